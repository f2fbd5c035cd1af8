"""Attention as a backend of vLLM, on its paged cache as that lies."""

import dataclasses
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

from ..._ops.attention import attention
from ..._ops.kv_cache import append_kv
from ..._warm_up import warm_up
from ._held import logger

_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
_FP8_CACHES = ("fp8", "fp8_e4m3")


@dataclasses.dataclass
class KachelMetadata:
    """The tensors are vLLM's own buffers, which only kernels read. So one captured graph serves every step."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Any
    seq_lens: Any
    block_table: Any
    slot_mapping: Any
    causal: bool


class KachelMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> KachelMetadata:
        common = common_attn_metadata
        if isinstance(common.causal, torch.Tensor):
            raise NotImplementedError(_cannot("mix causal and other sequences"))
        names = (field.name for field in dataclasses.fields(KachelMetadata) if field.name != "block_table")
        return KachelMetadata(block_table=common.block_table_tensor, **{name: getattr(common, name) for name in names})


class KachelBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "KACHEL"

    @staticmethod
    def get_impl_cls() -> type:
        return KachelImpl

    @staticmethod
    def get_builder_cls() -> type:
        return KachelMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, 257, 8))

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, *_WITHOUT_CACHE)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    supports_sliding_window = supports_non_causal = supports_sink


class KachelImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Any = None,
    ) -> None:
        # On the CPU vLLM does not ask the backend first.
        if not (KachelBackend.supports_attn_type(attn_type) and KachelBackend.supports_kv_cache_dtype(kv_cache_dtype)):
            raise NotImplementedError(_cannot(f"serve {attn_type} with a cache of {kv_cache_dtype}"))
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, scale
        self.kv_cache_dtype, self.attn_type, self.sinks = kv_cache_dtype, attn_type, sinks
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._reach = None if sliding_window is None else sliding_window - 1
        self._softcap = logits_soft_cap or None
        self._is_warm = False
        logger.info_once("Kachel serves attention.")

    def _caches(self, layer: Any, kv_cache: Any) -> tuple[Any, Any, dict[str, Any]]:
        """vLLM's is [pages, Hk, page size, D + Dv]. The last result has the scales."""
        if self.kv_cache_dtype not in _FP8_CACHES:
            scales = {}
        else:
            kv_cache, scales = (
                kv_cache.view(torch.float8_e4m3fn),
                {"k_scale": layer._k_scale, "v_scale": layer._v_scale},
            )
        both = kv_cache.transpose(1, 2)
        return both[..., : self.head_size], both[..., self.head_size :], scales

    def do_kv_cache_update(self, layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any) -> None:
        if self.attn_type in _WITHOUT_CACHE or not kv_cache.numel():
            return
        keys, values, scales = self._caches(layer, kv_cache)
        rows = min(len(key), len(slot_mapping))
        # Each slot's low half is all of it, so a view serves where a conversion would take a launch.
        slots = slot_mapping.view(torch.int32)[:: slot_mapping.element_size() // 4]
        append_kv(key[:rows], value[:rows], keys, values, slots[:rows], **scales)

    def forward(
        self, layer: Any, query: Any, key: Any, value: Any, kv_cache: Any, attn_metadata: Any, output: Any, **_: Any
    ) -> Any:
        if attn_metadata is None:  # vLLM is measuring its memory.
            return output.zero_()
        rows, starts = attn_metadata.num_actual_tokens, attn_metadata.query_start_loc
        if self.attn_type in _WITHOUT_CACHE:
            keys, values, options = key[:rows], value[:rows], {"cu_seqlens_k": starts}
        else:
            keys, values, options = self._caches(layer, kv_cache)
            sequences = len(starts) - 1
            options["block_table"] = attn_metadata.block_table[:sequences]
            options["seqlens_k"] = attn_metadata.seq_lens[:sequences]
            options["causal"] = attn_metadata.causal
        options |= self._modifiers(query.device) | {"cu_seqlens_q": starts, "out": output[:rows]}
        if not self._is_warm and query.device.type != "cpu":
            warm_up(attention, query[:rows], keys, values, **options)
            self._is_warm = True
        attention(query[:rows], keys, values, **options)
        return output

    def _modifiers(self, device: Any) -> dict[str, Any]:
        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.to(device)
        return {
            "scale": self.scale,
            "window": (self._reach, self._reach),
            "softcap": self._softcap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": None if self.sinks is None else self.sinks.float(),
        }


def _cannot(what: str) -> str:
    return f"Kachel's attention cannot {what}: set VLLM_KACHEL=linear,experts"
