"""conv and its gradients beside cuDNN, on channels-last bf16. Each result is first held against cuDNN's."""

import argparse
import functools
import math
import random
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import kachel
import timing

PASSES = ["Forward", "Input gradient", "Weight gradient"]
ALLOWED_ERROR = 1e-2


class Layer(NamedTuple):
    shape: tuple[int, ...]
    outputs: int
    side: int
    stride: int
    groups: int

    def text(self) -> str:
        return f"{' x '.join(map(str, self.shape))}; {self.outputs}, {self.side}, {self.stride}, {self.groups}"

    def arrays(self) -> list[Any]:
        """Gives x, w and the gradient of y."""
        images, channels, *pixels = self.shape
        windows = [math.ceil(each / self.stride) for each in pixels]
        filters = (self.outputs, *[self.side] * len(pixels), channels // self.groups)
        shapes = [(images, *pixels, channels), filters, (images, *windows, self.outputs)]
        return [timing.random_bf16(*shape).movedim(-1, 1) for shape in shapes]

    def ours(self, name: str, arrays: list[Any], config: Any = None) -> Any:
        x, w, dy = arrays
        window: dict[str, Any] = {"stride": self.stride, "padding": self.side // 2, "groups": self.groups}
        if name == "Forward":
            return kachel.conv(x, w, **window, config=config)
        if name == "Input gradient":
            return kachel.conv_backward_input(dy, w, x.shape[2:], **window, config=config)
        return kachel.conv_backward_weight(x, dy, self.side, **window, config=config)

    def cudnn(self, name: str, arrays: list[Any]) -> Any:
        x, w, dy = arrays
        dims = x.ndim - 2
        window = ([self.stride] * dims, [self.side // 2] * dims, [1] * dims, False, [0] * dims, self.groups)
        if name == "Forward":
            return torch.convolution(x, w, None, *window)
        wanted = [name == "Input gradient", name == "Weight gradient", False]
        return torch.ops.aten.convolution_backward(dy, x, w, None, *window, wanted)[wanted.index(True)]


LAYERS = [
    Layer((128, 64, 56, 56), 64, 3, 1, 1),
    Layer((128, 256, 14, 14), 256, 3, 1, 1),
    Layer((128, 128, 56, 56), 128, 3, 2, 1),
    Layer((128, 256, 56, 56), 64, 1, 1, 1),
    Layer((2, 320, 128, 128), 320, 3, 1, 1),
    Layer((1, 128, 1024, 1024), 128, 3, 1, 1),
    Layer((128, 3, 224, 224), 64, 7, 2, 1),
    Layer((128, 128, 56, 56), 128, 3, 1, 32),
    Layer((128, 96, 56, 56), 96, 7, 1, 96),
    Layer((1, 96, 16, 128, 128), 96, 3, 1, 1),
    Layer((16, 1280, 3000), 1280, 3, 2, 1),
]


def drawn_like(layer: Layer, draw: random.Random) -> Layer:
    """Gives a layer of the same kind, with other sizes."""

    def near(size: int, multiple: int = 1) -> int:
        return max(round(size * 2 ** draw.uniform(-0.6, 0.6) / multiple), 1) * multiple

    images, channels, *pixels = layer.shape
    inputs = near(channels, 32) if channels >= 32 else channels
    groups = inputs * layer.groups // channels if layer.groups > 1 else 1
    outputs = inputs if layer.outputs == channels else near(layer.outputs, 32)
    return Layer((near(images), inputs, *map(near, pixels)), outputs, layer.side, layer.stride, groups)


def race(layer: Layer, name: str, copies: list[list[Any]], turns: int) -> dict[str, float]:
    calls: dict[str, Callable[[Any], Any]] = {
        "Kachel": functools.partial(layer.ours, name),
        "cuDNN": functools.partial(layer.cudnn, name),
    }
    error = timing.relative_error(*(call(copies[0]).float() for call in calls.values()))
    if not error < ALLOWED_ERROR:
        raise SystemExit(f"{name} of {layer.text()} differs from cuDNN's by {error:.2e}")
    return timing.race({key: timing.Walk(call, copies, 4).microseconds for key, call in calls.items()}, turns)


def table(title: str, layers: list[Layer], turns: int) -> str:
    rows, ratios = [], []
    for layer in layers:
        copies = [layer.arrays()]
        size = sum(each.nbytes for each in copies[0])
        copies += [layer.arrays() for _ in range(timing.FEWEST_BYTES // size)]
        times = [race(layer, name, copies, turns) for name in PASSES]
        ratios.append([each["cuDNN"] / each["Kachel"] for each in times])
        rows.append([layer.text(), *(f"{t['Kachel']:.0f} ({r:.2f})" for t, r in zip(times, ratios[-1], strict=True))])
    means = [f"{statistics.geometric_mean(each):.2f} / {min(each):.2f}" for each in zip(*ratios, strict=True)]
    head = [f"{title}: input; outputs, filter, stride, groups", *PASSES]
    return timing.markdown_table(head, [*rows, ["Geometric mean / worst", *means]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--turns", type=int, default=timing.TURNS)
    options = parser.parse_args()
    print(f"{timing.describe_machine()}. --seed {options.seed}", end="\n\n", flush=True)
    torch.backends.cudnn.benchmark = True
    draw = random.Random(options.seed)
    print(table("Layers", LAYERS, options.turns), end="\n\n", flush=True)
    print(table("Drawn at random", [drawn_like(layer, draw) for layer in LAYERS], options.turns))


if __name__ == "__main__":
    main()
