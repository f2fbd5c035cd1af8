"""4-bit codes, between two to a byte and one to a byte. The first of two is in the low half."""

import math

import numpy as np

from .._plain import Array
from ._tensor import Tensor


def join(codes: Array) -> Array:
    """An odd row ends with a half of zero."""
    pairs = codes[..., 0::2].copy()
    pairs[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return pairs


def split(pairs: Array) -> Array:
    wide = pairs.astype("<u2")
    wide |= wide << 4
    wide &= 0x0F0F
    return wide.view(np.uint8)


def read_rows(tensor: Tensor, shape: tuple[int, ...]) -> Array:
    """Codes of that shape, from a tensor that has them in order, with any padding at the ends of the rows."""
    rows, length = math.prod(shape[:-1]), shape[-1]
    codes = np.empty((rows, length), np.uint8)
    for where, piece in tensor.pieces(math.prod(tensor.shape[len(shape) - 1 :])):
        codes[where] = split(piece)[:, :length]
    return codes.reshape(shape)


def read_columns(words: Tensor, bits: int) -> Array:
    """From int32 [R, C], each of which holds codes of 4 or 8 bits that lie below each other."""
    (rows, columns), per_word = words.shape, 32 // bits
    codes = np.empty((rows, per_word, columns), np.uint8)
    for where, piece in words.pieces(columns):
        codes[where] = (split(piece) if bits == 4 else piece).reshape(-1, columns, per_word).swapaxes(1, 2)
    return codes.reshape(rows * per_word, columns)
