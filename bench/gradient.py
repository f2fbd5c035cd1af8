"""The gradient of x through a packed weight, as a share of the speed of cuBLAS with a bf16 weight."""

import argparse
from typing import Any

import kachel
import timing
from kachel._frameworks._torch_gradient import times_weight

BATCH_SIZES = [256, 1024, 2048, 4096]
COPIES = 4  # A backward pass meets each weight once, and the L2 holds none of these from one turn to the next.


def share_of_cublas(weights: list[Any], values: list[Any], m: int) -> float:
    gradient = timing.random_bf16(m, values[0].shape[0])
    ours = timing.Walk(lambda w: times_weight(gradient, w._tensor, w._form, w.shape[1]), weights, len(weights))
    theirs = timing.Walk(lambda each: gradient @ each, values, len(values))
    if (error := timing.relative_error(ours.result().float(), theirs.result().float())) > timing.BASELINE_ERROR:
        raise SystemExit(f"the results differ by {error} for {weights[0]!r} and M={m}")
    times = timing.race({"ours": ours.microseconds, "theirs": theirs.microseconds})
    return times["theirs"] / times["ours"]


def layer(n: int, k: int, format: str) -> tuple[list[Any], list[Any]]:
    count = max(COPIES, timing.FEWEST_BYTES // (n * k))
    floats = timing.random_bf16(n, k, scale=k**-0.5)
    weights = [kachel.pack(floats, format) for _ in range(count)]
    values = weights[0].unpack().bfloat16()
    return weights, [values.clone() for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="int4")
    format = parser.parse_args().format
    print(timing.describe_machine(), end="\n\n", flush=True)
    rows = []
    for n, k in timing.LAYERS:
        copies = layer(n, k, format)
        rows.append([f"{n} x {k}", *(f"{share_of_cublas(*copies, m):.2f}" for m in BATCH_SIZES)])
    print(timing.markdown_table(["N x K", *(f"M={m}" for m in BATCH_SIZES)], rows))


if __name__ == "__main__":
    main()
