"""attn_implementation="kachel"."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.utils import logging

from ..._ops.attention import attention
from ...nn._operators import narrowed

NAME = "kachel"
_LARGEST_HEAD = 256

_logger = logging.get_logger("transformers.kachel")
_takes_short_masks_by_config: dict[type, bool] = {}


def attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any) -> Any:
    """q, k and v are [B, H, S, D], and the result is [B, S, H, D]. The mask alone says what is visible, if given."""
    if options.get("block_indices") is not None:
        raise ValueError(f"{type(module).__name__} attends to chosen blocks, which Kachel cannot: use 'sdpa'")
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    # A lone query is the last one. Several without a mask are the first ones, also in a cache with room to spare.
    causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    if reason := _why_not(query, value, options):
        if not torch.compiler.is_compiling():
            _logger.warning_once(f"Kachel's attention {reason}, so PyTorch's serves such calls.")
        return _by_pytorch(module, query, key, value, attention_mask, causal, options)
    q, out_dtype = narrowed(query.transpose(1, 2), torch.bfloat16)
    sinks = options.get("s_aux")
    out = attention(
        q,
        key.transpose(1, 2).to(q.dtype),
        value.transpose(1, 2).to(q.dtype),
        scale=options.get("scaling"),
        causal=causal,
        align="top_left",
        softcap=options.get("softcap"),
        bias=_bias(attention_mask, options.get("position_bias")),
        sinks=None if sinks is None else sinks.float().reshape(-1),
        dropout=options.get("dropout") or 0.0,
    )
    return out.to(out_dtype).contiguous(), None


def _bias(mask: Any, position_bias: Any) -> Any:
    if mask is None or position_bias is None:
        return position_bias if mask is None else mask
    return torch.where(mask, position_bias, -torch.inf) if mask.dtype is torch.bool else position_bias + mask


def _why_not(query: Any, value: Any, options: dict[str, Any]) -> str | None:
    if options.get("output_attentions"):
        return "keeps no weights"
    if options.get("sinks") is not None:
        return "has no sink for each query"
    if max(query.shape[-1], value.shape[-1]) > _LARGEST_HEAD:
        return f"takes heads of up to {_LARGEST_HEAD}"
    return "takes no float64" if query.dtype is torch.float64 else None


def _by_pytorch(module: Any, query: Any, key: Any, value: Any, mask: Any, causal: bool, options: Any) -> Any:
    """What sdpa would pass over takes the model's own eager attention, which wants a mask to add."""
    beyond_sdpa = [options.get(name) for name in ("softcap", "s_aux", "sinks")]
    if all(each is None for each in beyond_sdpa) and not options.get("output_attentions"):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if eager is None:
        raise ValueError(f"Kachel's attention cannot serve this call of {type(module).__name__}: use 'eager'")
    if causal:
        mask = torch.ones((1, 1, query.shape[2], key.shape[2]), dtype=torch.bool, device=query.device).tril()
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    return eager(module, query, key, value, mask, **options)


def make_mask(*args: Any, config: Any = None, **kwargs: Any) -> Any:
    """A model that does not call `attend` would add a mask of bools to its scores, and take None for no mask."""
    return (sdpa_mask if _takes_short_masks(type(config)) else eager_mask)(*args, config=config, **kwargs)


@torch.compiler.assume_constant_result
def _takes_short_masks(config_class: type) -> bool:
    if config_class not in _takes_short_masks_by_config:
        models = [each for each in _subclasses(PreTrainedModel) if each.config_class is config_class]
        with_interface = [each for each in models if each._can_set_attn_implementation()]
        if models and not with_interface:
            _logger.warning(f"{models[-1].__name__} does not use AttentionInterface, so it keeps its own attention.")
        takes = any(each._supports_sdpa or each._supports_flash_attn for each in with_interface)
        _takes_short_masks_by_config[config_class] = takes
    return _takes_short_masks_by_config[config_class]


def _subclasses(base: Any) -> Iterator[Any]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
