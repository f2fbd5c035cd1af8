"""Races on fixed shapes, for the tables that stay the same from one release to the next."""

import argparse
import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import cases
import timing
from cases import Case, ConfigCase, ExpertsCase, LayerCase, MatmulCase

LAYOUTS = ["rrr", "rcr", "crr", "ccr"]
CUBES = [(side, side, side) for side in (1024, 2048, 4096, 8192)]
EXPERT_ROWS = [8, 16, 32, 64, 128, 256]
INVARIANT_LAYERS = [(4096, 4096), (28672, 4096), (4096, 14336), (10240, 8192)]


@dataclass
class Grid:
    """A cell is the geometric mean of its cases' speeds over their best peers."""

    head: Sequence[object]
    rows: dict[str, list[list[Case]]]


def matmul() -> Grid:
    shapes = [*CUBES, (3840, 4096, 2048), (4095, 4097, 4099), (4096, 50257, 768)]
    rows: dict[str, list[list[Case]]] = {
        " x ".join(map(str, shape)): [[MatmulCase("bf16", layout, *shape)] for layout in LAYOUTS] for shape in shapes
    }
    return Grid(["M x N x K", *LAYOUTS], rows)


def experts() -> Grid:
    rows: dict[str, list[list[Case]]] = {
        format: [[ExpertsCase(format, 128, 1536, 2048, mean)] for mean in EXPERT_ROWS]
        for format in ("bf16", "fp8", "int4", "mxfp4")
    }
    return Grid(["Weights, by the mean rows of an expert", *EXPERT_ROWS], rows)


def awkward() -> Grid:
    thin = [(450, 5376, 21504), (128, 128, 65536), (1536, 1536, 1536), (65536, 64, 128), (256, 512, 40000)]
    batches = [(512, 512, 64, 96), (512, 64, 512, 96), (1000, 2048, 1024, 4)]
    layers = [(270, 7168, 16384), (320, 5120, 25600), (700, 3584, 18944)]
    calls: list[Case] = [
        *(MatmulCase("bf16", "rrr", *shape) for shape in [*thin, *batches]),
        *(MatmulCase(type, layout, 4096, 4096, 4096) for type in ("fp32", "tf32") for layout in ("rrr", "rcr")),
        *(LayerCase("bf16", *shape) for shape in layers),
        *(LayerCase("int4+act-order", m, 4096, 4096) for m in (128, 2048)),
    ]
    return Grid(["Call, with M x N x K", "Over cuBLAS"], {f"{call.name}: {call.text}": [[call]] for call in calls})


def invariance() -> Grid:
    case = functools.partial(ConfigCase, config={"batch_invariant": True})
    rows: dict[str, list[list[Case]]] = {
        kind: [[case(kind, m, *layer) for layer in INVARIANT_LAYERS] for m in timing.BATCH_SIZES]
        for kind in ("int4", "fp8", "bf16", "fp8+fp8")
    }
    return Grid(["Share of the default's speed", *(f"M={m}" for m in timing.BATCH_SIZES)], rows)


GRIDS = {grid.__name__: grid for grid in (matmul, experts, awkward, invariance)}


def take_cases(grid: Grid) -> list[Case]:
    return [case for cells in grid.rows.values() for cell in cells for case in cell]


def table_of(grid: Grid) -> str:
    sizes = {name: list(map(len, cells)) for name, cells in grid.rows.items()}
    remaining, faults = take_cases(grid), list[str]()
    grid.rows.clear()  # A case holds its operands, so it must go when its race is over.
    results = list(cases.race((remaining.pop(0) for _ in range(len(remaining))), faults))
    if faults:
        raise SystemExit("\n".join(faults))
    speeds = filter(None, (result.speed() for result in results))
    rows = [
        [name, *(f"{statistics.geometric_mean(next(speeds) for _ in range(count)):.2f}" for count in counts)]
        for name, counts in sizes.items()
    ]
    return timing.markdown_table(grid.head, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=GRIDS)
    names = parser.parse_args().tables
    print(timing.describe_machine(), end="\n\n", flush=True)
    torch.manual_seed(0)
    for name in names:
        print(table_of(GRIDS[name]()), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
