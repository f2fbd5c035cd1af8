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
# Which of a word's nibbles holds each of its eight columns.
_AWQ_NIBBLES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])


class Gptq(Scheme):
    marks = _MARKS

    def __init__(self, settings: Settings) -> None:
        settings.refuse("is_marlin_format", "Marlin's order: use the GPTQ checkpoint that it was made from")
        settings.refuse("rotation", "rotated activations")
        version = settings.choice(settings.first_of("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
        self._zero_offset = 1 if version == "gptq" else 0
        self._bits = settings.choice("bits", (4, 8))
        self._group_size = settings.group_size("group_size")
        self._act_order = settings.flag("desc_act")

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
        codes = _nibbles.read_columns(words, self._bits).T
        if self._bits == 4:
            return "int4", codes, unless_usual(_nibbles.read_rows(zeros, (zeros.shape[0], n)).T + self._zero_offset)
        if (zeros.read_bits()[:, :n] != _SIGN_BIT - self._zero_offset).any():
            raise zeros.error("has zero points other than 128, and Kachel supports 8 bits only where symmetric")
        codes ^= _SIGN_BIT
        return "int8", codes.view(np.int8), None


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
