"""Packed weights."""

import sys
import weakref
from typing import Any, NoReturn

from . import _native
from ._call import outside_graphs
from ._devices import CPU, device_name, parse_device
from ._frameworks import Framework, framework_of
from ._native import Type
from ._pack_arguments import (
    GroupSize,
    Source,
    groups_of_scales,
    parse_activations,
    parse_flag,
    parse_format,
    parse_group_size,
    read_group_index,
    read_source,
)
from ._place import Place
from ._plain import Plain, unpack_plain
from ._shard import check_shard, shard

# These were made before PyTorch was imported, or by another framework.
WITHOUT_TENSOR: "weakref.WeakSet[PackedWeight]" = weakref.WeakSet()


class PackedWeight:
    """An [N, K] or [E, N, K] weight in the order that its device's tensor cores read. `pack` makes one."""

    __module__ = "kachel"
    __slots__ = ("__weakref__", "_form", "_made_without_tensor", "_origin", "_packed", "_shape", "_tensor")

    def __init__(self, packed: _native.Weight, origin: Framework) -> None:
        self._packed = packed
        self._origin = origin
        self._shape = packed.info.shape
        # These two stand for the weight in PyTorch's operators. A compiled graph must find them there already.
        self._tensor: Any = None
        self._form = ""
        if sys.modules.get("torch") is not None and origin.name in ("PyTorch", "NumPy"):
            self._give_tensor()
        self._made_without_tensor = self._tensor is None
        if self._made_without_tensor:
            WITHOUT_TENSOR.add(self)

    @property
    def shape(self) -> tuple[int, ...]:
        """(N, K), or (E, N, K) for experts."""
        return self._shape

    @property
    def format(self) -> str:
        """As given to `pack`."""
        return self._packed.info.format.name

    @property
    def group_size(self) -> GroupSize | None:
        """A length along K, or (rows, length) where rows share their scales. None for a format without scales."""
        info = self._packed.info
        return info.group_size or None if info.group_rows == 1 else (info.group_rows, info.group_size)

    @property
    def sparse(self) -> bool:
        """As given to `pack`."""
        return self._packed.info.sparse

    @property
    def gated(self) -> bool:
        """As given to `pack`."""
        return self._packed.info.gated

    @property
    def symmetric(self) -> bool:
        """False if it has zero points."""
        return not self._packed.info.has_zeros

    @property
    def activations(self) -> str | None:
        """It is "int8" for an int4 weight that was packed for those, and otherwise None."""
        return "int8" if self._packed.info.two_level else None

    @property
    def device(self) -> str:
        """Either "cpu" or such as "cuda:0"."""
        return device_name(self._packed.device)

    @outside_graphs
    def unpack(self) -> Any:
        """The weight's values as a float32 array of the framework that it was packed from.

        Where that framework has no arrays on the weight's device, the result is a NumPy array.
        """
        return self._unpack_for(self._origin)

    @outside_graphs
    def update(self, weight: Any, scales: Any = None, *, zeros: Any = None, global_scale: Any = None) -> None:
        """Replaces the values in place, so that a captured graph sees the new ones. The arguments are as in `pack`.

        With `scales`, the zeros and the global scale that are left out stay as they are. Floats are quantised afresh.

        It runs in the current stream's order. No other stream or thread may use the weight meanwhile.
        """
        framework = _framework_of_weight(weight)
        source = read_source(framework, weight, scales, zeros, global_scale)
        if source.weight.shape != self._shape:
            raise ValueError(f"weight has shape {source.weight.shape}: it must keep the shape {self._shape}")
        place = Place(framework, source.weight.device)
        self._write(source, place)

    def record_stream(self, stream: Any) -> None:
        """As a tensor's: once the weight is freed, its memory is not reused until that stream's work has finished."""
        framework = Place(self._origin, self._packed.device).framework
        if framework is None or self._packed.device == CPU:
            return  # the driver waits for all streams before it frees memory, and the simulator has none
        array = self._packed.allocation.array
        if not hasattr(array, "record_stream"):
            raise TypeError(
                f"this weight's memory is {framework.name}'s, which records no streams: keep the weight alive until "
                "the stream has finished"
            )
        array.record_stream(stream)

    @outside_graphs
    def to(self, device: object) -> "PackedWeight":
        """A copy on "cpu", "cuda", "cuda:N" or a framework's device. Waits for the work on both devices."""
        return self._copy_for(self._origin, parse_device(device, self._origin.current_gpu))

    @outside_graphs
    def shard(self, dim: int, rank: int, world_size: int) -> "PackedWeight":
        """Part `rank` of `world_size` along a dimension, with exactly the values that it has here.

        The parts are those of torch.tensor_split. Along N, a gated weight's two halves are each cut that way.
        """
        check_shard(self._shape, dim, rank, world_size)
        part = shard(self._plain(), int(dim), int(rank), int(world_size))
        return from_plain(part, self._origin, self._packed.device)

    def _give_tensor(self) -> None:
        from ._frameworks import _torch, _torch_weights

        if self._tensor is None and _torch.FRAMEWORK.has_device(self._packed.device):
            self._tensor, self._form = _torch_weights.tensor_and_form(self._packed)

    def _plain(self) -> Plain:
        return unpack_plain(self._packed, self._origin)

    def _write(self, source: Source, place: Place) -> None:
        self._packed.update(*source, place.stream, place.allocate)
        place.finish()
        if self._tensor is not None:
            framework_of("w", self._tensor).mark_written(self._tensor)

    def _unpack_for(self, framework: Framework) -> Any:
        place = Place(framework, self._packed.device)
        values = place.empty(self._shape, Type.fp32)
        place.begin()
        self._packed.unpack(values, place.stream)
        place.finish()
        return values.array if place.framework else place.download(values)

    def _copy_for(self, framework: Framework, device: int) -> "PackedWeight":
        return PackedWeight(self._packed.to(device, Place(framework, device).allocate), framework)

    def __copy__(self) -> "PackedWeight":
        return self.to(self.device)

    def __deepcopy__(self, memo: object) -> "PackedWeight":
        return self.to(self.device)

    def __getstate__(self) -> dict[str, Any]:
        from . import _pickled  # it needs this module

        return _pickled.state_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from . import _pickled

        PackedWeight.__init__(self, *_pickled.restore(state))

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"{getattr(function, '__name__', function)} was given a packed weight, which is not a tensor: "
            "use kachel.linear or w.unpack()"
        )

    def __repr__(self) -> str:
        optional: dict[str, object] = {"group_size": self.group_size, "sparse": self.sparse, "gated": self.gated}
        optional |= {"activations": self.activations}
        options = "".join(f", {name}={value!r}" for name, value in optional.items() if value)
        return f"kachel.PackedWeight(shape={self.shape}, format={self.format!r}{options}, device={self.device!r})"


@outside_graphs
def pack(
    weight: Any,
    format: str,
    *,
    group_size: GroupSize | None = None,
    scales: Any = None,
    zeros: Any = None,
    global_scale: Any = None,
    group_index: Any = None,
    sparse: bool = False,
    gated: bool = False,
    symmetric: bool = True,
    activations: str | None = None,
) -> PackedWeight:
    """Packs a weight on the device where it lies. A value is (code - zero) * scale.

    Args:
        weight: [N, K] as in torch.nn.Linear, or [E, N, K] for `grouped_linear`. float32, float16 or bfloat16 values,
            which are rounded to nearest. With `scales`, codes, one an element: int8 for "int8", and otherwise their
            bits as uint8, or for "fp8" and "bf8" that type.
        format: "bf16", "fp16", "fp8", "bf8", "int8", "int4", "mxfp4" or "nvfp4".
        group_size: how many values along K share a scale: a multiple of 16, or -1 for a whole row. (rows, length) is a
            block, and (-1, -1) a whole matrix. The default is 128 for int4, 32 for mxfp4, 16 for nvfp4, and otherwise
            -1, unless `scales` plainly has one scale for each row or each matrix.
        scales: one for each group, after the experts' dimension. e8m0 for mxfp4 and e4m3 for nvfp4, or their bits.
            Two-level scales are uint8, and each (code - zero) * scale must fit int8.
        zeros: for int4: uint8 from 0 to 16, in the shape of `scales`. The default is 8.
        global_scale: a number that multiplies every scale. Or float32 [N] or [E, N], and for nvfp4 also [E].
            Only nvfp4 and two-level scales have one.
        group_index: int32 [K], each column's group, as GPTQ's g_idx. Or [E, K], where each expert has its own.
        sparse: keeps only the two values of each four along K that may differ from zero.
        gated: the first N / 2 rows are a gate for the others, for activation="swiglu".
        symmetric: if False, int4 is quantised from each group's least to its largest value, with an integer zero point.
        activations: the format of the `Quantized` x that the weight is meant for. With "int8", int4 gets two-level
            scales: an integer for each group, times a global scale for each row. It still takes the other types of x.
    """
    framework = _framework_of_weight(weight)
    source = read_source(framework, weight, scales, zeros, global_scale)
    kind = parse_format(format)
    if group_size is None and group_index is None and source.scales is not None:
        groups = groups_of_scales(kind, source.weight, source.scales)
    else:
        groups = parse_group_size(group_size)
    flags = parse_flag("sparse", sparse), parse_flag("gated", gated), parse_flag("symmetric", symmetric)
    x_type = parse_activations(activations)
    index = None if group_index is None else read_group_index(framework, group_index, source.weight)
    place = Place(framework, source.weight.device)
    packed = _native.pack(*source, index, kind, *groups, *flags, x_type, place.stream, place.allocate)
    place.finish()
    return PackedWeight(packed, framework)


def from_plain(plain: Plain, origin: Framework, device: int) -> PackedWeight:
    return PackedWeight(plain.pack(Place(origin, device)), origin)


def not_packed(name: str, w: object) -> TypeError:
    return TypeError(f"{name} is of type {type(w).__name__}, not a packed weight: pass what kachel.pack returns for it")


def _framework_of_weight(weight: Any) -> Framework:
    if isinstance(weight, PackedWeight):
        raise TypeError(f"weight is already packed, as {weight!r}: use it as it is, or pass weight.unpack()")
    return framework_of("weight", weight)
