"""The tables of the docs: which script measures each, and how its printed table becomes the published one."""

import re
from collections.abc import Callable
from dataclasses import dataclass

Rows = list[list[str]]  # The first is the head.
TIMES = "\N{MULTIPLICATION SIGN}"
LAYER_HEAD = f"Weights {TIMES} activations"
WORST_CALLS = 12
LEVEL = 0.995  # Anything above it would be printed as 1.00.

RUNS = {
    "linear": "linear.py --overlap-only",
    "humming": "linear.py --overlap-only --humming --kinds int4 fp8 --layers 6144x4096 4096x4096 28672x4096",
    "overlap": "linear.py --kinds int4+zeros bf16 int8+int8 -m 1 16 64 128 256",
    "any-size": "linear.py --overlap-only --kinds bf16 fp8 int4 --random 8",
    "matmul": "fixed.py matmul",
    "gradient": "gradient.py",
    "experts": "fixed.py experts",
    "moe": "moe.py",
    "conv": "conv.py",
    "awkward": "fixed.py awkward",
    "invariance": "fixed.py invariance",
    "model": "model.py",
    "mixture": "model.py --shape Qwen3-30B-A3B",
    "attention": "attention.py",
    "operators": "ops.py",
    "tutorial": "tutorial.py",
    "calls": "calls.py",
    "random": "table.py",
    "host": "overheads.py --host",
}

# A row of linear.py that is not here keeps its name.
LABELS = {
    "int4": "int4, groups of 128 x bf16",
    "int4+zeros": "the same with zero points",
    "int4+gptq": "the same with fp16 scales, as in GPTQ files",
    "int4+two-level": "the same with two-level scales",
    "int4+int8": "int4, two-level scales x int8",
    "fp8+fp8": "fp8 x fp8, scales for rows and columns",
    "fp8+fp8+blocks": "fp8 x fp8, blocks of 128 x 128",
    "bf16+sparse": "2:4 bf16 x bf16",
    "PyTorch fp8, rows and columns": "PyTorch, the same scales",
    "cuBLASLt fp8, one scale a tensor": "cuBLASLt, one scale a tensor",
    "cuBLASLt fp8, blocks": "cuBLASLt, the same scales",
    "PyTorch int8, int32 out": "PyTorch, int32 out",
}
FLOORS_AFTER = {"int4+gptq": "4 bits", "fp8": "8 bits", "bf16": "16 bits"}
HEADLINES = ["int4", "Marlin", "Machete", "int4+int8", "fp8", "fp8+fp8", "bf16"]


def cells_of(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip()[1:-1].split("|")]


def printed_table(output: str, start: str) -> Rows:
    """The last table whose first cell starts so."""
    tables = [block.strip().splitlines() for block in output.split("\n\n") if block.lstrip().startswith(f"| {start}")]
    if not tables:
        raise ValueError(f"the output has no table that starts with {start!r}")
    head, _, *rows = tables[-1]
    return [cells_of(line) for line in (head, *rows)]


def markdown(rows: Rows) -> str:
    lines = (f"| {' | '.join(row)} |".replace("|  ", "| ") for row in rows)
    # An x that starts a cell or follows a comma is an argument's name.
    head, *body = (re.sub(r"(?<![|,]) x ", f" {TIMES} ", line) for line in lines)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def is_ours(name: str) -> bool:
    return re.fullmatch(r"[a-z0-9+-]+", name) is not None


def label_of(name: str) -> str:
    if not is_ours(name):
        return f"*{LABELS.get(name, name)}*"
    weights, activations, *more = name.split("+") if "+" in name else (name, "bf16")
    return LABELS.get(name, ", ".join([f"{weights} x {activations}", *more]))


def layers(rows: Rows) -> Rows:
    """Each floor goes under the last row of its width."""
    head, *body = rows
    floors = {name.removeprefix("read once, "): cells for name, *cells in body if name.startswith("read once")}
    published = [[LAYER_HEAD, head[1], *(cell.removeprefix("M=") for cell in head[2:])]]
    for name, *cells in body:
        if not name.startswith("read once"):
            published.append([label_of(name), *cells])
        if (width := FLOORS_AFTER.get(name)) in floors:
            published.append([f"*floor, {width}*", *floors[width][:4], *[""] * (len(cells) - 4)])
    return published


def only(*names: str) -> Callable[[Rows], Rows]:
    return lambda rows: layers([rows[0], *(row for row in rows[1:] if row[0] in names)])


def without_overlap(rows: Rows) -> Rows:
    speeds = {name: cells for name, *cells in rows[1:]}
    shares = [
        [name, *(f"{float(slow) / float(fast):.2f}" for slow, fast in zip(alone, cells, strict=True))]
        for name, cells in speeds.items()
        if (alone := speeds.get(f"{name}, no overlap"))
    ]
    return [["Share of the overlapped speed", *rows[0][1:]], *shares]


def losses(rows: Rows) -> Rows:
    """For each of Kachel's rows and each peer that is ahead of it somewhere, the M at which it is furthest ahead."""
    sizes = rows[0][1:]
    found = [["Kind", "Loses to", "Share of its speed", "At"]]
    ours: list[str] = []
    for row in rows[1:]:
        if row[0].startswith("read once"):
            continue
        ours, peer = (row, ["cuBLAS bf16", *["1"] * len(sizes)]) if is_ours(row[0]) else (ours, row)
        share, m = min((float(a) / float(b), m) for a, b, m in zip(ours[1:], peer[1:], sizes, strict=True) if a and b)
        if share < LEVEL:
            found.append([ours[0], peer[0], f"{share:.2f}", m])
    return found


def beside_the_best_peer(rows: Rows) -> Rows:
    """The columns of decoding, which are all but the last."""
    head, *body = (row[:-1] for row in rows)
    ours = {name: cells for name, *cells in body}
    peers = [cells for name, cells in ours.items() if name.startswith("*") and all(cells)]
    return [
        head,
        ["Kachel's int4, through `generate`", *ours["int4, `generate`"]],
        ["Kachel's int4, the step alone", *ours["int4"]],
        ["*The best peer's step*", *(max(column, key=int) for column in zip(*peers, strict=True))],
        ["*A step in bf16*", *ours["*cuBLAS bf16*"]],
    ]


@dataclass
class Table:
    run: str
    start: str  # of the printed table's first cell
    edit: Callable[[Rows], Rows] = lambda rows: rows

    def text(self, output: str) -> str:
        return markdown(self.edit(printed_table(output, self.start)))


SPEED_UP = "Speed-up over cuBLAS bf16"
TABLES = {
    "linear": Table("linear", SPEED_UP, layers),
    "headline": Table("linear", SPEED_UP, only(*HEADLINES)),
    "losses": Table("linear", SPEED_UP, losses),
    "humming": Table("humming", SPEED_UP, only("int4", "Humming int4", "fp8", "Humming fp8")),
    "overlap": Table("overlap", SPEED_UP, without_overlap),
    "any-size": Table("any-size", SPEED_UP),
    "matmul": Table("matmul", "M x N x K"),
    "gradient": Table("gradient", "N x K"),
    "experts": Table("experts", "Weights"),
    "moe": Table("moe", "Microseconds"),
    "moe-random": Table("moe", "Drawn"),
    "conv": Table("conv", "Layers"),
    "conv-random": Table("conv", "Drawn"),
    "awkward": Table("awkward", "Call"),
    "invariance": Table("invariance", "Share"),
    "model": Table("model", "Llama"),
    "model-headline": Table("model", "Llama", beside_the_best_peer),
    "mixture": Table("mixture", "Qwen"),
    "prefill": Table("attention", "Forward"),
    "training": Table("attention", "Training"),
    "prefill-features": Table("attention", "Features"),
    "paged-decoding": Table("attention", "Decoding"),
    "operators": Table("operators", "Row length"),
    "tutorial": Table("tutorial", "Step"),
    "small-operators": Table("calls", "Small operator"),
    "odd-shapes": Table("calls", "Odd shape"),
    "random": Table("random", "Over the best peer"),
    "worst": Table("random", "Call", lambda rows: rows[: 1 + WORST_CALLS]),
    "host": Table("host", "Host microseconds"),
}
