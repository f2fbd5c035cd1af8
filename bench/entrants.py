"""The rows of the linear benchmark: each kind of packed weight, and its peers."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

import kachel
import timing

BASELINE = "cuBLAS bf16"
BLOCK = 128
FP8 = torch.float8_e4m3fn


@dataclass
class Entrant:
    """`prepare` takes the bf16 x, and returns the call of one copy, and the values that x has for that call."""

    prepare: Callable[[Any], tuple[Callable[[Any], Any], Any]]
    copies: list[Any]
    values: Any  # of the weight, in float32
    allowed_error: float = timing.BASELINE_ERROR
    takes: Callable[[int], bool] = lambda m: True


def copies_of(make: Callable[[], Any], size: int) -> list[Any]:
    return [make() for _ in range(timing.copy_count(size))]


def pruned(weight: Any) -> Any:
    """Keeps the two largest of each four."""
    fours = weight.view(-1, 4)
    return fours.scatter(1, fours.abs().topk(2, largest=False).indices, 0).view_as(weight)


def spread(scales: Any, like: Any) -> Any:
    """One scale for each element."""
    rows, cols = (-(-size // count) for size, count in zip(like.shape, scales.shape, strict=True))
    return scales.repeat_interleave(rows, 0).repeat_interleave(cols, 1)[: like.shape[0], : like.shape[1]]


def values_of(x: Any) -> Any:
    return x.codes.float() * spread(x.scales, x.codes) if isinstance(x, kachel.Quantized) else x.float()


def fp8_blocks(weight: Any) -> tuple[Any, Any]:
    """Codes and float32 scales, as DeepSeek's checkpoints have them."""
    scales = torch.nn.functional.max_pool2d(weight.abs().float()[None], BLOCK, ceil_mode=True)[0] / 448
    return (weight / spread(scales, weight)).to(FP8), scales


def int4_with_zeros(weight: Any) -> dict[str, Any]:
    groups = weight.float().unflatten(1, (-1, timing.GROUP_SIZE))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scales = ((high - low) / 15).bfloat16()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15).flatten(1)
    return {"weight": codes.byte(), "scales": scales[..., 0], "zeros": zeros[..., 0].byte()}


def int4_with_fp16_scales(weight: Any) -> dict[str, Any]:
    """As GPTQ files have them. They have too many bits for the early way with bf16 activations."""
    groups = weight.float().unflatten(1, (-1, timing.GROUP_SIZE))
    scales = (groups.abs().amax(2, keepdim=True) / 7).half()
    return {"weight": (groups / scales + 8).round().clamp(0, 15).flatten(1).byte(), "scales": scales[..., 0]}


def for_int8(weight: Any) -> dict[str, Any]:
    return {"weight": weight, "activations": "int8"}


def given_blocks(weight: Any) -> dict[str, Any]:
    codes, scales = fp8_blocks(weight)
    return {"weight": codes, "scales": scales, "group_size": (BLOCK, BLOCK)}


def cublas(weight: Any) -> Entrant:
    return Entrant(
        lambda x: (functools.partial(torch.nn.functional.linear, x), x.float()),
        copies_of(weight.clone, weight.nbytes),
        weight.float(),
    )


def pytorch_int4(weight: Any) -> Iterator[tuple[str, Entrant]]:
    given = int4_with_zeros(weight)
    codes, scales = given["weight"], given["scales"]
    offsets = (8 - given["zeros"].bfloat16()) * scales
    pairs = codes[:, ::2] << 4 | codes[:, 1::2]
    terms = torch.stack([scales.T, offsets.T], dim=2).contiguous()
    copies = copies_of(lambda: (torch._convert_weight_to_int4pack(pairs, 8), terms.clone()), pairs.nbytes)
    values = (codes.float() - 8) * spread(scales.float(), codes) + spread(offsets.float(), codes)

    def call(x: Any, copy: Any) -> Any:
        return torch._weight_int4pack_mm(x, copy[0], timing.GROUP_SIZE, copy[1])

    def prepare(x: Any) -> Any:
        return functools.partial(call, x), x.float()

    # Past this it is twenty times slower than cuBLAS, and only makes the benchmark long.
    yield "PyTorch int4", Entrant(prepare, copies, values, takes=lambda m: m <= 256)


def scaled_mm(codes: Any, scales: Any, x_group: int | None, one_scale: bool = False) -> Entrant:
    def prepare(x: Any) -> Any:
        q = kachel.quantize(x, "fp8", x_group)
        if one_scale:
            q = kachel.Quantized(x.to(FP8), torch.ones(1, 1, device=x.device), "fp8")
        by_columns = q.scales.T.contiguous().T if x_group else q.scales
        return lambda copy: torch._scaled_mm(q.codes, copy.T, by_columns, scales.T, out_dtype=x.dtype), values_of(q)

    return Entrant(prepare, copies_of(codes.clone, codes.nbytes), codes.float() * spread(scales, codes))


def pytorch_fp8(weight: Any) -> Iterator[tuple[str, Entrant]]:
    rows = weight.abs().amax(1, keepdim=True).float() / 448
    yield "PyTorch fp8, rows and columns", scaled_mm((weight / rows).to(FP8), rows, None)
    tensor = rows.amax().view(1, 1)
    yield "cuBLASLt fp8, one scale a tensor", scaled_mm((weight / tensor).to(FP8), tensor, None, one_scale=True)


def cublas_blocks(weight: Any) -> Iterator[tuple[str, Entrant]]:
    entrant = scaled_mm(*fp8_blocks(weight), BLOCK)
    entrant.takes = lambda m: m % 4 == 0
    yield "cuBLASLt fp8, blocks", entrant


def pytorch_int8(weight: Any) -> Iterator[tuple[str, Entrant]]:
    codes = kachel.quantize(weight, "int8").codes

    def prepare(x: Any) -> Any:
        x_codes = kachel.quantize(x, "int8").codes
        return lambda copy: torch._int_mm(x_codes, copy.T), x_codes.float()

    copies = copies_of(codes.clone, codes.nbytes)
    yield "PyTorch int8, int32 out", Entrant(prepare, copies, codes.float(), takes=lambda m: m > 16)


def cusparselt(weight: Any) -> Iterator[tuple[str, Entrant]]:
    kept = pruned(weight)
    copies = copies_of(lambda: torch._cslt_compress(kept), weight.nbytes // 2)

    def prepare(x: Any) -> Any:
        return lambda copy: torch._cslt_sparse_mm(copy, x.T).T, x.float()

    yield "cuSPARSELt", Entrant(prepare, copies, kept.float(), takes=lambda m: m % 8 == 0)


def humming(weight: Any, weight_config: dict[str, Any]) -> Entrant:
    try:
        from humming.layer import HummingLayer
    except ImportError as error:
        raise SystemExit(f"--humming needs `pip install humming-kernels`: {error}") from error

    def loaded() -> Any:
        layer = HummingLayer(*weight.shape, weight_config=dict(weight_config), torch_dtype=weight.dtype).cuda()
        layer.load_from_unquantized(weight)
        return layer

    def transformed() -> Any:
        layer = loaded()
        layer.transform()
        return layer

    plain = loaded()
    values = plain.weight_schema.dequant_tensors(plain.state_dict()).float()
    return Entrant(lambda x: (lambda layer: layer(x), x.float()), copies_of(transformed, plain.weight.nbytes), values)


@dataclass
class Kind:
    format: str
    x_format: str | None = None  # of quantised activations, which are made before the clock starts
    x_group: int | None = None
    arguments: Callable[[Any], dict[str, Any]] = lambda weight: {"weight": weight}  # of pack
    peers: Callable[[Any], Iterator[tuple[str, Entrant]]] = field(default=lambda weight: iter(()))
    in_humming: dict[str, Any] | None = None  # its weight_config

    def activations(self, x: Any) -> Any:
        return x if self.x_format is None else kachel.quantize(x, self.x_format, self.x_group)

    def entrants(self, weight: Any, plans: dict[str, Any]) -> dict[str, Entrant]:
        """One for each of the configs, under its key."""
        pack = functools.partial(kachel.pack, format=self.format, **self.arguments(weight))
        first = pack()
        bits = {"int4": 4, "mxfp4": 4, "nvfp4": 4, "bf16": 16}.get(self.format, 8) // (2 if first.sparse else 1)
        copies, values = copies_of(pack, weight.numel() * bits // 8), first.unpack()

        def prepare(config: Any, x: Any) -> Any:
            given = self.activations(x)
            return functools.partial(kachel.linear, given, config=config), values_of(given)

        return {
            key: Entrant(functools.partial(prepare, config), copies, values, timing.CONTRACT_ERROR)
            for key, config in plans.items()
        }


KINDS = {
    "int4": Kind("int4", peers=pytorch_int4, in_humming={"dtype": "int4", "group_size": timing.GROUP_SIZE}),
    "int4+zeros": Kind("int4", arguments=int4_with_zeros),
    "int4+two-level": Kind("int4", arguments=for_int8),
    "int4+gptq": Kind("int4", arguments=int4_with_fp16_scales),
    "mxfp4": Kind("mxfp4"),
    "nvfp4": Kind("nvfp4"),
    "fp8": Kind("fp8", in_humming={"dtype": "float8e4m3"}),
    "int8": Kind("int8", in_humming={"dtype": "int8"}),
    "bf16": Kind("bf16"),
    "fp8+fp8": Kind("fp8", "fp8", peers=pytorch_fp8),
    "fp8+fp8+blocks": Kind("fp8", "fp8", BLOCK, given_blocks, cublas_blocks),
    "int8+int8": Kind("int8", "int8", peers=pytorch_int8),
    "int4+fp8": Kind("int4", "fp8"),
    "mxfp4+fp8": Kind("mxfp4", "fp8"),
    "int4+int8": Kind("int4", "int8", arguments=for_int8),
    "bf16+sparse": Kind("bf16", arguments=lambda weight: {"weight": pruned(weight), "sparse": True}, peers=cusparselt),
}
