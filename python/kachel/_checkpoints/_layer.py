"""A stored layer, whose tensors' types and shapes have been checked, but whose values have not been read."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .._frameworks import Framework
from .._pack_arguments import ALL
from .._plain import Array, Plain
from .._shard import select_rows
from .._weight import PackedWeight, from_plain
from ._tensor import Tensor

FLOATS = ("float16", "bfloat16", "float32")
FLOAT8_FORMATS = {"float8_e4m3fn": "fp8", "float8_e5m2": "bf8"}
ANY = None  # as an extent
USUAL_ZERO = 8  # of int4
INPUT_SCALES = ".pre_quant_scale"

Reader = Callable[["LayerTensors"], "Layer"]


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    name: str
    origin: str
    shape: tuple[int, ...]
    tensors: Sequence[str]
    read: Callable[[], Plain]
    parts: Sequence["Layer"] = ()  # if it is a concatenation, those that it was made of
    activations: str | None = None  # the format to which its module quantises x
    gated: bool = False
    static_scale: float | None = None  # for all of x, in the place of a scale that is found for each row
    input_scales: Tensor | None = None  # by which its module multiplies each column of x first
    # Where only the model can tell whether stacked experts are stored as [E, K, N], this takes the answer.
    orient: Callable[[bool], "Layer"] | None = None
    unheld: int = 0  # if it is empty, how many values packing it still makes

    def rows(self, rows: Array) -> "Layer":
        start = 0
        for part in self.parts:
            if ((start <= rows) & (rows < start + part.shape[0])).all():
                return part.rows(rows - start)
            start += part.shape[0]
        shape = (*self.shape[:-2], len(rows), self.shape[-1])
        return dataclasses.replace(self, shape=shape, read=lambda: select_rows(self.read(), rows), parts=())

    def oriented(self, shape: tuple[int, ...], transposed: bool) -> "Layer":
        """For a model whose experts have this [E, N, K]. `transposed` counts only where the shapes cannot tell."""
        if self.orient is None or (self.shape == shape and shape[1] != shape[2]):
            return self
        return self.orient(transposed or shape[1] != shape[2])

    def pack(self, framework: Framework, device: int) -> PackedWeight:
        plain = self.read()
        try:
            return from_plain(plain, framework, device)
        except ValueError as error:
            # The advice after the cause is for callers of pack. Here, other values would be another model.
            cause = str(error).partition(". ")[0]
            raise ValueError(f"{self.origin}: layer {self.name} cannot be packed as it is stored: {cause}") from None


class LayerTensors:
    """The tensors whose names begin with a layer's. `found` is the one that showed that there is such a layer."""

    def __init__(self, tensors: Mapping[str, Tensor], name: str, found: Tensor) -> None:
        self.name = name
        self._tensors = tensors
        self._origin = found.origin
        self._taken: list[str] = []

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self._origin}: layer {self.name} {cause}")

    def has(self, suffix: str) -> bool:
        return self.name + suffix in self._tensors

    def take(self, suffix: str, dtypes: Sequence[str], *shapes: Sequence[int | None]) -> Tensor:
        """It must have one of the dtypes, and one of the shapes if there are any."""
        if not self.has(suffix):
            raise self.error(f"lacks the tensor {self.name}{suffix}. If this is one of several shards, give the folder")
        tensor = self._tensors[self.name + suffix]
        if tensor.dtype not in dtypes:
            raise tensor.error(f"has the dtype {tensor.dtype}, and its scheme calls for {' or '.join(dtypes)}")
        if shapes and not any(_fits(tensor.shape, shape) for shape in shapes):
            wanted = " or ".join(str(list(shape)).replace("None", "any") for shape in shapes)
            raise tensor.error(f"has the shape {list(tensor.shape)}, and its layer and scheme call for {wanted}")
        self._taken.append(tensor.name)
        return tensor

    def take_if_there(self, suffix: str, dtypes: Sequence[str], *shapes: Sequence[int | None]) -> Tensor | None:
        return self.take(suffix, dtypes, *shapes) if self.has(suffix) else None

    def first_of(self, *suffixes: str) -> str:
        return next(filter(self.has, suffixes), suffixes[0])

    def first_fit(self, readers: Sequence[Reader]) -> Layer:
        """If the tensors fit none of the readers, this raises the first one's error."""
        errors = []
        for reader in readers:
            self._taken = []
            try:
                return reader(self)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    def take_input_scales(self, layer: Layer) -> Layer:
        """The layer with its pre_quant_scale, if it has one."""
        scales = self.take_if_there(INPUT_SCALES, FLOATS, layer.shape[-1:])
        return layer if scales is None else dataclasses.replace(layer, input_scales=scales)

    def layer(self, shape: tuple[int, ...], read: Callable[[], Plain]) -> Layer:
        return Layer(self.name, self._origin, shape, self._taken, read)


def ceil_div(count: int, each: int) -> int:
    return -(-count // each)


def group_count(size: int, group: int) -> int:
    return 1 if group == ALL else ceil_div(size, group)


def unless_usual(zeros: Array) -> Array | None:
    """A weight without zero points is faster."""
    return None if (zeros == USUAL_ZERO).all() else zeros


def read_group_index(tensor: Tensor | None, group_size: int, groups: int) -> Array | None:
    """None where the groups simply follow each other."""
    if tensor is None:
        return None
    index = tensor.read()
    columns = np.arange(len(index))
    if np.array_equal(index, columns * 0 if group_size == ALL else columns // group_size):
        return None
    if not np.array_equal(np.unique(index), np.arange(groups)):
        raise tensor.error(
            f"has {len(np.unique(index))} different values from {index.min()} to {index.max()}, "
            f"and must name each of the groups from 0 to {groups - 1}"
        )
    return index.astype(np.int32)


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(want in (ANY, size) for size, want in zip(shape, wanted, strict=True))
