"""vLLM's Marlin, Machete and CUTLASS kernels as peers, for those who have them.

They come from an installed vllm, or from the library that VLLM_KERNELS names, which is _C_stable_libtorch.abi3.so in
vLLM's wheel. Its experts are in another, which VLLM_MOE_KERNELS names. The calls are those of vLLM 0.26.
"""

import functools
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import kachel
import timing
from entrants import FP8, Entrant, copies_of, spread, values_of

LIBRARY = "_C_stable_libtorch.abi3.so"
# vLLM numbers a type by its fields. This one has four bits of mantissa, a bias of 8, and the usual flags.
CODES_WITH_A_ZERO_OF_8 = 4 << 8 | 8 << 17 | 1 << 50


@functools.cache
def load(variable: str, library: str) -> bool:
    path: str | Path | None = os.environ.get(variable)
    if not path and (package := importlib.util.find_spec("vllm")) and package.origin:
        path = next(Path(package.origin).parent.glob(library), None)
    if path:
        torch.ops.load_library(path)
    return bool(path)


def operators() -> Any:
    """It is None without vLLM."""
    return torch.ops._C if load("VLLM_KERNELS", LIBRARY) else None


def int4(weight: Any, rounded: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
    """Returns codes from -8 to 7, their groups' scales as `rounded` leaves them, and their values."""
    groups = weight.float().unflatten(1, (-1, timing.GROUP_SIZE))
    scales = rounded(groups.abs().amax(2) / 7).float()
    codes = (groups / scales[..., None]).round().clamp(-8, 7).flatten(1)
    return codes.to(torch.int8), scales, codes * spread(scales, codes)


def words_of(codes: Any) -> Any:
    """[K / 8, N] and column-major, with eight neighbours along K in each int32."""
    nibbles = codes.view(torch.uint8) & 15
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32).T


def marlin(weight: Any) -> Entrant:
    ops, (n, k) = operators(), weight.shape
    codes, scales, values = int4(weight, torch.Tensor.bfloat16)
    locks = torch.zeros(1024, dtype=torch.int32, device=weight.device)
    packed = ops.gptq_marlin_repack(words_of(codes + 8).contiguous(), locks[:0], k, n, 4, False)
    # Marlin wants each 64 scales as the transpose of an 8 x 8 matrix.
    shuffled = scales.T.reshape(-1, 8, 8).mT.reshape(-1, n).bfloat16().contiguous()

    def call(x: Any, copy: Any) -> Any:
        unused, sizes = [None] * 5, (len(x), n, k)
        return ops.marlin_gemm(
            x, None, copy[0], None, copy[1], *unused, locks, CODES_WITH_A_ZERO_OF_8, *sizes, True, False, True, False
        )

    copies = copies_of(lambda: (packed.clone(), shuffled.clone()), packed.nbytes)
    return Entrant(lambda x: (functools.partial(call, x), x.float()), copies, values)


def marlin_mixture(experts: int, slots: int, width: int, hidden: int) -> tuple[Any, list[Any]] | None:
    """Gives vLLM's steps for a layer of int4 experts, and two copies of its weights. It is timed and not checked.

    Kachel's `elementwise` stands in for the gate's kernel, which is in the other library.
    """
    if not load("VLLM_MOE_KERNELS", f"_moe{LIBRARY}"):
        return None
    ops, locks = torch.ops._moe_C, torch.zeros(1024, dtype=torch.int32, device="cuda")

    def random_weight(n: int, k: int) -> tuple[Any, Any]:
        codes = torch.randint(-(2**31), 2**31, (experts, k // 16, 2 * n), dtype=torch.int32, device="cuda")
        return codes, timing.random_bf16(experts, k // timing.GROUP_SIZE, n, scale=k**-0.5 / 4)

    def layer(x: Any, logits: Any, weights: Any) -> Any:
        rows = len(x) * slots
        tile = min([side for side in (8, 16, 32, 48) if rows / experts < 0.9 * side], default=64)
        padded = min(rows * tile, rows + experts * (tile - 1))
        factors, ids = x.new_empty((len(x), slots), dtype=torch.float32), locks.new_empty((len(x), slots))
        ops.topk_softmax(factors, ids, torch.empty_like(ids), logits, False, None)
        tables = locks.new_empty(padded), locks.new_empty(-(-padded // tile)), locks.new_empty(1)
        ops.moe_align_block_size(ids, experts, tile, *tables, None)

        def product(a: Any, weight: Any, is_second: bool) -> Any:
            codes, scales = weight
            n = scales.shape[-1]
            operands = a, a.new_empty(rows, n), codes, None, scales, *[None] * 5, locks, *tables, factors
            sizes = tile, 1 if is_second else slots, is_second, CODES_WITH_A_ZERO_OF_8, len(a), n, a.shape[1]
            return ops.moe_wna16_marlin_gemm(*operands, *sizes, True, False, True, False, -1, -1, -1)

        gate, up = product(x, weights[0], is_second=False).chunk(2, -1)
        results = product(kachel.elementwise("silu(a) * b", a=gate, b=up), weights[1], is_second=True)
        out = torch.empty_like(x)
        ops.moe_sum(results.view(len(x), slots, width), out)
        return out

    return layer, [(random_weight(2 * hidden, width), random_weight(width, hidden)) for _ in range(2)]


def machete(weight: Any) -> Entrant:
    ops = operators()
    codes, scales, values = int4(weight, torch.Tensor.bfloat16)
    packed = ops.machete_prepack_B(words_of(codes + 8), weight.dtype, CODES_WITH_A_ZERO_OF_8, weight.dtype)
    by_groups = scales.T.bfloat16().contiguous()

    def call(x: Any, copy: Any) -> Any:
        return ops.machete_mm(
            x, copy[0], CODES_WITH_A_ZERO_OF_8, None, copy[1], None, timing.GROUP_SIZE, None, None, None
        )

    copies = copies_of(lambda: (packed.clone(), by_groups.clone()), packed.nbytes)
    return Entrant(lambda x: (functools.partial(call, x), x.float()), copies, values)


def with_quantized(format: str, call: Callable[[kachel.Quantized, Any], Any]) -> Callable[[Any], Any]:
    def prepare(x: Any) -> Any:
        q = kachel.quantize(x, format)
        return functools.partial(call, q), values_of(q)

    return prepare


def cutlass_int4_by_fp8(weight: Any) -> Entrant:
    """It rounds each code times its scale to fp8. These scales are powers of two, so that it can be checked."""
    ops = operators()
    rows = weight.abs().amax(1, keepdim=True).float() / 64
    codes, scales, values = int4(weight / rows, lambda scales: scales.log2().ceil().exp2())
    packed = ops.cutlass_encode_and_reorder_int4b(words_of(codes))
    tables = ops.cutlass_pack_scale_fp8(scales.T.contiguous().to(FP8))

    def call(q: kachel.Quantized, copy: Any) -> Any:
        return ops.cutlass_w4a8_mm(q.codes, *copy, timing.GROUP_SIZE, rows[:, 0], q.scales[:, 0], None, None)

    copies = copies_of(lambda: (packed.clone(), tables.clone()), packed.nbytes)
    return Entrant(with_quantized("fp8", call), copies, values * rows)


def cutlass_8_bits(format: str, weight: Any) -> Entrant:
    w = kachel.quantize(weight, format)

    def call(q: kachel.Quantized, copy: Any) -> Any:
        out = weight.new_empty(len(q.codes), len(weight))
        operators().cutlass_scaled_mm(out, q.codes, copy.T, q.scales, w.scales.T, None)
        return out

    return Entrant(with_quantized(format, call), copies_of(w.codes.clone, w.codes.nbytes), values_of(w))


PEERS: dict[str, dict[str, Callable[[Any], Entrant]]] = {
    "int4": {"Marlin": marlin, "Machete": machete},
    "int4+fp8": {"CUTLASS int4, with scales in fp8": cutlass_int4_by_fp8},
    "int4+int8": {"CUTLASS int4, with scales in fp8": cutlass_int4_by_fp8},
    "fp8+fp8": {"CUTLASS fp8": functools.partial(cutlass_8_bits, "fp8")},
    "int8+int8": {"CUTLASS int8": functools.partial(cutlass_8_bits, "int8")},
}


def entrants(kind: str, weight: Any) -> dict[str, Entrant]:
    """The peers of one of the KINDS in entrants.py."""
    if kind not in PEERS or operators() is None or any(side % timing.GROUP_SIZE for side in weight.shape):
        return {}
    # CUTLASS reorders int4 in unguarded steps of 256 along K, and so leaves the weight's memory for any other K.
    unsafe = cutlass_int4_by_fp8 if weight.shape[1] % 256 else None
    return {name: make(weight) for name, make in PEERS[kind].items() if make is not unsafe}
