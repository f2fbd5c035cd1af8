"""GPTQ and AWQ, which store a weight transposed, in 32-bit words."""

import numpy as np

from .._plain import Array, Plain
from . import _nibbles
from ._layer import ANY, FLOATS, Layer, LayerTensors, group_count, read_group_index, unless_usual
from ._scheme import Scheme
from ._settings import Settings
from ._tensor import Tensor

_MARKS = (".qweight", ".qzeros", ".g_idx")
_SIGN_BIT = 0x80
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
# Which of a word's nibbles holds each of its eight columns.
_AWQ_NIBBLES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])


class Gptq(Scheme):
    marks = _MARKS

    def __init__(self, settings: Settings) -> None:
        settings.refuse("is_marlin_format", "Marlin's order: use the GPTQ checkpoint that it was made from")
        settings.refuse("rotation", "rotated activations")
        version = settings.choice(settings.first_of("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
        self._has_offset = version == "gptq"
        self._bits = settings.choice("bits", (4, 8))
        self._group_size = settings.group_size("group_size")
        self._act_order = settings.flag("desc_act")
        self._symmetric = settings.flag("sym")
        self._varies_by_layer = bool(settings.values.get("dynamic"))

    def layer(self, tensors: LayerTensors) -> Layer:
        per_word = 32 // self._bits
        words = tensors.take(".qweight", ["int32"], (ANY, ANY))
        k, n = words.shape[0] * per_word, words.shape[1]
        groups = group_count(k, self._group_size)
        scales = tensors.take(".scales", FLOATS, (groups, n))
        zeros = tensors.take(".qzeros", ["int32"], (groups, group_count(n, per_word)))
        take_index = tensors.take if self._act_order else tensors.take_if_there
        index = take_index(".g_idx", ["int32", "int64"], (k,))

        def read() -> Plain:
            format, codes, zero_points = self._read_codes(words, zeros, n)
            group_index = read_group_index(index, self._group_size, groups)
            return Plain(format, codes, scales.read().T, zero_points, None, group_index, group_size=self._group_size)

        return tensors.layer((n, k), read)

    def _read_codes(self, words: Tensor, zeros: Tensor, n: int) -> tuple[str, Array, Array | None]:
        codes, zero_points = _nibbles.read_columns(words, self._bits).T, self._read_zero_points(zeros, n)
        if self._bits == 4:
            return "int4", codes, unless_usual(zero_points.T)
        if (zero_points != _SIGN_BIT).any():
            raise zeros.error("has zero points other than 128, and Kachel supports 8 bits only where symmetric")
        codes ^= _SIGN_BIT
        return "int8", codes.view(np.int8), None

    def _read_zero_points(self, zeros: Tensor, n: int) -> Array:
        """[groups, N]."""
        words, middle = zeros.read().view(np.uint32), 2 ** (self._bits - 1)
        if self._symmetric:
            # Kernels for symmetric layers never read this tensor, so its writers do not agree on what it holds.
            stored = self._fields(words, n)
            if len(values := np.unique(stored)) <= 1 or set(values) == {middle - 1, middle}:
                return np.full_like(stored, middle)
            if not self._varies_by_layer:
                raise zeros.error(
                    "has zero points that differ, but its config says sym: the two do not belong together"
                )
        if self._has_offset:
            # One was subtracted from all fields at once, so a zero point of 0 has borrowed from the next.
            words += _ONE_IN_EACH_FIELD[self._bits]
        return self._fields(words, n)

    def _fields(self, words: Array, n: int) -> Array:
        octets = words.view(np.uint8)
        return (_nibbles.split(octets) if self._bits == 4 else octets)[:, :n]


class Awq(Scheme):
    marks = _MARKS

    def __init__(self, settings: Settings) -> None:
        for spelling in ("version", "format", "checkpoint_format"):
            settings.choice(spelling, ["gemm"], "gemm")
        settings.choice(settings.first_of("bits", "w_bit"), [4])
        settings.choice("zero_point", [True], True)
        self._group_size = settings.group_size(settings.first_of("group_size", "q_group_size"))

    def layer(self, tensors: LayerTensors) -> Layer:
        words = tensors.take(".qweight", ["int32"], (ANY, ANY))
        k, n = words.shape[0], words.shape[1] * 8
        groups = group_count(k, self._group_size)
        scales = tensors.take(".scales", FLOATS, (groups, n))
        zeros = tensors.take(".qzeros", ["int32"], (groups, n // 8))

        def read() -> Plain:
            codes, zero_points = _read_interleaved(words).T, unless_usual(_read_interleaved(zeros).T)
            return Plain("int4", codes, scales.read().T, zero_points, group_size=self._group_size)

        return tensors.layer((n, k), read)


def _read_interleaved(words: Tensor) -> Array:
    rows, columns = words.shape
    codes = np.empty((rows, columns, 8), np.uint8)
    for where, piece in words.pieces(columns):
        codes[where] = _nibbles.split(piece).reshape(-1, columns, 8)[..., _AWQ_NIBBLES]
    return codes.reshape(rows, columns * 8)
