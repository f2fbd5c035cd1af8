"""Draws the table of packed weights in docs/performance.md, so that the pictures show no figure that it lacks."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from tables import cells_of

OWN_COLOURS = ["#0b5fa5", "#5fb0e5", "#2a9d78"]
PEER_COLOURS = ["#d1600f", "#6b6b6b", "#8e5aa8", "#b8336a"]


@dataclass
class Line:
    name: str
    speed_ups: dict[int, float]  # by M
    is_peer: bool


def read_panels(table: str) -> list[list[Line]]:
    """A peer, which is in italics, and a row that starts with "the same" go with the row above."""
    head, _, *rows = table.splitlines()
    sizes = [int(cell.removeprefix("M=")) for cell in cells_of(head)[1:]]
    panels: list[list[Line]] = []
    for name, *cells in map(cells_of, rows):
        line = Line(name.strip("*"), {m: float(x) for m, x in zip(sizes, cells, strict=True) if x}, name[0] == "*")
        if not line.is_peer and not name.startswith("the same"):
            panels.append([])
        panels[-1].append(line)
    return panels


def draw(axes: Any, lines: list[Line]) -> None:
    own, peers = itertools.cycle(OWN_COLOURS), itertools.cycle(PEER_COLOURS)
    for line in lines:
        style = {"color": next(peers), "linestyle": "--"} if line.is_peer else {"color": next(own)}
        if line.name.startswith("floor"):
            style = {"color": "#9a9a9a", "linestyle": "-."}
        label = "Kachel" if line is lines[0] else line.name.removeprefix("the same with ")
        axes.plot(list(line.speed_ups), list(line.speed_ups.values()), marker="o", markersize=3, label=label, **style)
    axes.axhline(1, color="black", linewidth=0.8, linestyle=":", label="cuBLAS bf16")
    sizes = list(lines[0].speed_ups)
    axes.set_xscale("log")
    axes.set_xticks(sizes, map(str, sizes), fontsize=7)
    axes.minorticks_off()
    axes.set(title=lines[0].name, ylim=(0, 5))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=7, loc="upper right", borderaxespad=0, handlelength=1.5)


def save(panels: list[list[Line]], columns: int, inches: tuple[float, float], path: Path) -> None:
    rows = -(-len(panels) // columns)
    size = (inches[0] * columns, inches[1] * rows)
    figure, grid = plt.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
    for axes, lines in zip(grid.flat, panels, strict=False):
        draw(axes, lines)
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    figure.supxlabel("M, the number of tokens", fontsize=9)
    figure.supylabel("Speed-up over cuBLAS bf16", fontsize=9)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def draw_pictures(table: str, folder: Path) -> None:
    # With text as text and fixed ids, the files are small and change only when the figures do.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kachel", "font.size": 8})
    panels = read_panels(table)
    save(panels, 3, (3.4, 2.3), folder / "speed-formats.svg")
    save(panels[:1], 1, (6, 3), folder / "speed-int4.svg")
