"""Linear layers on packed weights, attention, experts and more, for the arrays of PyTorch, CuPy, NumPy and JAX.

    w = kachel.pack(weight, "int4")
    y = kachel.linear(x, w, bias)
    c = kachel.matmul(a, b)

GPU arrays run on their framework's current stream. CPU arrays run on the simulator, which is for checking, not speed.
`kachel.nn` has the PyTorch modules.
"""

import importlib as _importlib
import typing as _typing

from . import _native, _nvrtc
from ._checkpoints import load, save
from ._join import concat, stack
from ._kernel import Kernel, kernel
from ._native import CompileError, Finding
from ._normalized import Normalized
from ._ops.attention import attention, attention_backward
from ._ops.conv import conv, conv_backward_input, conv_backward_weight
from ._ops.decoder import linear_add_norm, linear_qkv
from ._ops.elementwise import elementwise
from ._ops.kv_cache import append_kv, merge_attention, rope
from ._ops.linear import grouped_linear, linear
from ._ops.matmul import einsum, grouped_matmul, matmul
from ._ops.moe import moe, moe_sort
from ._ops.permute import ck_shuffle, ck_unshuffle, permute, transpose
from ._ops.pool import im2col, pool
from ._ops.row import add_rms_norm_quantize, layer_norm, quantize, reduce, rms_norm, softmax, topk, topk_softmax
from ._quantized import Quantized
from ._warm_up import warm_up
from ._weight import PackedWeight, pack

__all__ = [
    "CompileError",
    "Finding",
    "Kernel",
    "Normalized",
    "PackedWeight",
    "Quantized",
    "__version__",
    "add_rms_norm_quantize",
    "append_kv",
    "attention",
    "attention_backward",
    "ck_shuffle",
    "ck_unshuffle",
    "concat",
    "conv",
    "conv_backward_input",
    "conv_backward_weight",
    "einsum",
    "elementwise",
    "grouped_linear",
    "grouped_matmul",
    "im2col",
    "kernel",
    "layer_norm",
    "linear",
    "linear_add_norm",
    "linear_qkv",
    "load",
    "matmul",
    "merge_attention",
    "moe",
    "moe_sort",
    "pack",
    "permute",
    "pool",
    "quantize",
    "reduce",
    "rms_norm",
    "rope",
    "save",
    "softmax",
    "stack",
    "topk",
    "topk_softmax",
    "transpose",
    "warm_up",
]
__version__: str = _native.version

_nvrtc.offer_pip_packages()

if _typing.TYPE_CHECKING:
    from . import nn as nn
else:

    def __getattr__(name: str) -> object:
        """Only `nn` needs PyTorch, so it is imported at its first use."""
        if name == "nn":
            return _importlib.import_module(".nn", __name__)
        raise AttributeError(f"module 'kachel' has no attribute {name!r}")
