"""GPTQ and AWQ, which store a weight transposed, in 32-bit words."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._pack_arguments import ALL
from .._plain import Array, Plain
from . import _nibbles
from ._layer import ANY, FLOATS, Layer, LayerTensors, group_count, read_group_index, unless_usual
from ._scheme import Scheme
from ._settings import Settings
from ._tensor import Tensor

VARYING = ("bits", "group_size", "sym", "desc_act")
_MARKS = (".qweight", ".qzeros", ".g_idx")
_SIGN_BIT = 0x80
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
# Which of a word's nibbles holds each of its eight columns.
AWQ_NIBBLES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])


class _Kind(NamedTuple):
    """The settings that may differ between layers."""

    bits: int
    group_size: int
    symmetric: bool = False
    act_order: bool = False


def _variants(settings: Settings) -> list[Settings]:
    """GPTQModel's `dynamic` has other settings by pattern. A pattern after "-:" leaves its layers unquantised."""
    dynamic = settings.section("dynamic")
    overrides = (dynamic.section(pattern) for pattern in dynamic.values if not pattern.startswith("-:"))
    return list(filter(is_quantised, settings.variants(overrides, *VARYING))) or [settings]


def is_quantised(settings: Settings) -> bool:
    return settings.values.get("bits") not in (16, 32)


def _kinds_that_fit(tensors: LayerTensors, kinds: list[_Kind], k_of: Callable[[_Kind], int | None]) -> list[_Kind]:
    """The shapes tell which settings a layer has. `k_of` gives its K under a kind, or None if that cannot be.

    Patterns would not do. They were matched with the modules' names, which need not be those in the file.
    """
    groups = tensors.take(".scales", FLOATS, (ANY, ANY)).shape[0]
    fitting = [each for each in kinds if (k := k_of(each)) is not None and group_count(k, each.group_size) == groups]
    if len({(each.bits, each.group_size if groups > 1 else ALL) for each in fitting}) > 1:
        raise tensors.error("has shapes that fit several of the config's widths or group sizes, so its own are unknown")
    return fitting or kinds[:1]  # The checks that follow say what does not fit.


class Gptq(Scheme):
    marks = _MARKS

    def __init__(self, settings: Settings, variants: list[Settings] | None = None) -> None:
        settings.refuse("is_marlin_format", "Marlin's order: use the GPTQ checkpoint that it was made from")
        settings.refuse("rotation", "rotated activations")
        version = settings.choice(settings.first_of("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
        self._has_offset = version == "gptq"
        self._kinds = [
            _Kind(each.choice("bits", (4, 8)), each.group_size("group_size"), each.flag("sym"), each.flag("desc_act"))
            for each in variants or _variants(settings)
        ]

    def layer(self, tensors: LayerTensors) -> Layer:
        words = tensors.take(".qweight", ["int32"], (ANY, ANY))
        (rows, n), zero_words = words.shape, tensors.take(".qzeros", ["int32"], (ANY, ANY)).shape[1]

        def k_of(kind: _Kind) -> int | None:
            return rows * 32 // kind.bits if zero_words == group_count(n, 32 // kind.bits) else None

        kinds = _kinds_that_fit(tensors, self._kinds, k_of)
        bits, group_size = kinds[0][:2]
        groups = group_count(k := rows * 32 // bits, group_size)
        scales = tensors.take(".scales", FLOATS, (groups, n))
        zeros = tensors.take(".qzeros", ["int32"], (groups, group_count(n, 32 // bits)))
        take_index = tensors.take if any(each.act_order for each in kinds) else tensors.take_if_there
        index = take_index(".g_idx", ["int32", "int64"], (k,))

        def read() -> Plain:
            format, codes, zero_points = self._read_codes(words, zeros, kinds)
            group_index = read_group_index(index, group_size, groups)
            return Plain(format, codes, scales.read().T, zero_points, None, group_index, group_size=group_size)

        return tensors.layer((n, k), read)

    def _read_codes(self, words: Tensor, zeros: Tensor, kinds: list[_Kind]) -> tuple[str, Array, Array | None]:
        codes = _nibbles.read_columns(words, kinds[0].bits).T
        zero_points = self._read_zero_points(zeros, len(codes), kinds)
        if kinds[0].bits == 4:
            return "int4", codes, unless_usual(zero_points.T)
        if (zero_points != _SIGN_BIT).any():
            raise zeros.error("has zero points other than 128, and Kachel supports 8 bits only where symmetric")
        codes ^= _SIGN_BIT
        return "int8", codes.view(np.int8), None

    def _read_zero_points(self, zeros: Tensor, n: int, kinds: list[_Kind]) -> Array:
        """[groups, N]."""
        words, bits, symmetric = zeros.read().view(np.uint32), kinds[0].bits, {each.symmetric for each in kinds}
        if True in symmetric:
            # Kernels for symmetric layers never read this tensor, so its writers do not agree on what it holds.
            stored, middle = _fields(words, bits, n), 2 ** (bits - 1)
            values = set(np.unique(stored))
            if len(values) <= 1 or (symmetric == {True} and values == {middle - 1, middle}):
                return np.full_like(stored, middle)
            if symmetric == {True}:
                raise zeros.error(
                    "has zero points that differ, but its config says sym: the two do not belong together"
                )
        if self._has_offset:
            # One was subtracted from all fields at once, so a zero point of 0 has borrowed from the next.
            words += _ONE_IN_EACH_FIELD[bits]
        return _fields(words, bits, n)


def _fields(words: Array, bits: int, n: int) -> Array:
    octets = words.view(np.uint8)
    return (_nibbles.split(octets) if bits == 4 else octets)[:, :n]


class Awq(Scheme):
    marks = _MARKS

    def __init__(self, settings: Settings, variants: list[Settings] | None = None) -> None:
        for spelling in ("version", "format", "checkpoint_format"):
            settings.choice(spelling, ["gemm"], "gemm")
        self._needs_zeros = settings.flag("zero_point", True)
        self._kinds = [
            _Kind(
                each.choice(each.first_of("bits", "w_bit"), [4]),
                each.group_size(each.first_of("group_size", "q_group_size")),
            )
            for each in variants or _variants(settings)
        ]

    def layer(self, tensors: LayerTensors) -> Layer:
        words = tensors.take(".qweight", ["int32"], (ANY, ANY))
        k, n = words.shape[0], words.shape[1] * 8
        group_size = _kinds_that_fit(tensors, self._kinds, lambda _: k)[0].group_size
        groups = group_count(k, group_size)
        scales = tensors.take(".scales", FLOATS, (groups, n))
        # AWQ's kernels read the zero points of a symmetric layer too.
        zeros = (tensors.take if self._needs_zeros else tensors.take_if_there)(".qzeros", ["int32"], (groups, n // 8))

        def read() -> Plain:
            zero_points = None if zeros is None else unless_usual(read_interleaved(zeros).T)
            return Plain("int4", read_interleaved(words).T, scales.read().T, zero_points, group_size=group_size)

        return tensors.layer((n, k), read)


def read_interleaved(words: Tensor) -> Array:
    rows, columns = words.shape
    codes = np.empty((rows, columns, 8), np.uint8)
    for where, piece in words.pieces(columns):
        codes[where] = _nibbles.split(piece).reshape(-1, columns, 8)[..., AWQ_NIBBLES]
    return codes.reshape(rows, columns * 8)
