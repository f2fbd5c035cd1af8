"""The speed-up of kachel.grouped_linear over torch._grouped_mm in bf16, on 128 experts of 1536 x 2048."""

import argparse
import functools
from typing import Any

import torch

import kachel
import timing

BASELINE = "torch._grouped_mm"
EXPERTS, N, K = 128, 1536, 2048
CALLS = 4  # in a graph. The smallest weight is four times the L2, so two copies are enough
COPIES = 2


def routed(mean: int) -> Any:
    """Each expert's end row, for rows that choose their experts at random."""
    choices = torch.randint(EXPERTS, (EXPERTS * mean,), device="cuda")
    return torch.bincount(choices, minlength=EXPERTS).cumsum(0).int()


def reference(x: Any, values: Any, offsets: Any) -> Any:
    parts = x.float().tensor_split(offsets[:-1].tolist())
    return torch.cat([part @ matrix.float().T for part, matrix in zip(parts, values, strict=True)])


def measure(weights: dict[str, list[Any]], mean: int) -> dict[str, float]:
    x, offsets = timing.random_bf16(EXPERTS * mean, K), routed(mean)
    walks = {}
    for name, copies in weights.items():
        if name == BASELINE:
            walk, values = timing.Walk(lambda w: torch._grouped_mm(x, w.mT, offsets), copies, CALLS), copies[0]
        else:
            call = functools.partial(kachel.grouped_linear, x, offsets=offsets)
            walk, values = timing.Walk(call, copies, CALLS), copies[0].unpack()
        error = timing.relative_error(walk.result(), reference(x, values, offsets))
        if not error < timing.CONTRACT_ERROR:
            raise SystemExit(f"{name} is wrong at {mean} rows an expert: error {error:.1e}")
        walks[name] = walk.microseconds
    return timing.race(walks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["bf16", "fp8", "int4", "mxfp4"])
    parser.add_argument(
        "--rows", nargs="+", type=int, default=[8, 16, 32, 64, 128, 256], help="of an expert, in the mean"
    )
    arguments = parser.parse_args()
    print(timing.describe_machine(), end="\n\n", flush=True)
    torch.manual_seed(0)
    weight = timing.random_bf16(EXPERTS, N, K, scale=K**-0.5)
    weights = {BASELINE: [weight.clone() for _ in range(COPIES)]}
    weights |= {format: [kachel.pack(weight, format) for _ in range(COPIES)] for format in arguments.formats}
    times = [measure(weights, mean) for mean in arguments.rows]
    rows = [[f"{BASELINE}, microseconds", *(f"{each[BASELINE]:.0f}" for each in times)]]
    rows += [[name, *(f"{each[BASELINE] / each[name]:.2f}" for each in times)] for name in arguments.formats]
    print(timing.markdown_table(["Rows an expert", *arguments.rows], rows))


if __name__ == "__main__":
    main()
