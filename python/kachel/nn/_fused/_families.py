"""The families of models that can be fused, as data, and the test that a module is one of theirs and nothing more."""

from typing import Any, NamedTuple

import torch

from .._experts import Experts
from .._linear import Linear


class Family(NamedTuple):
    """How a family's layer differs from Llama's, beyond what its modules show, such as biases, experts and sinks.

    Attributes:
        prefix: how the names of its classes start.
        windows: whether the config's sliding window holds in "no" layer, in "all", or in those "listed" as sliding.
        norms: the names of the norms before and after the attention, and before and after the feed-forward part.
        norm_offset: what a norm adds to its weight.
        router: the name of a mixture's router.
        rope_by_layer_type: whether sliding layers have their own angles.
    """

    prefix: str
    windows: str = "no"
    norms: tuple[str, str | None, str, str | None] = ("input_layernorm", None, "post_attention_layernorm", None)
    norm_offset: int = 0
    router: str = "gate"
    rope_by_layer_type: bool = False


_GEMMA_NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)
_BY_PACKAGE = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral", windows="all"),
    "qwen2": Family("Qwen2", windows="listed"),
    "qwen3": Family("Qwen3", windows="listed"),
    "gemma3": Family("Gemma3", windows="listed", norms=_GEMMA_NORMS, norm_offset=1, rope_by_layer_type=True),
    "qwen3_moe": Family("Qwen3Moe", windows="all"),
    "mixtral": Family("Mixtral", windows="all"),
    "gpt_oss": Family("GptOss", windows="listed", router="router"),
}
FAMILIES = {f"transformers.models.{package}.modeling_{package}": family for package, family in _BY_PACKAGE.items()}

# The kernels' name for each activation as a gate, by the name of its class.
GATES = {"SiLUActivation": "swiglu", "SiLU": "swiglu", "GELUTanh": "geglu_tanh", "NewGELUActivation": "geglu_tanh"}
SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_OF_PYTORCH = (torch.nn.Linear, torch.nn.Embedding, torch.nn.ModuleList, torch.nn.SiLU, torch.nn.ReLU, torch.nn.GELU)


def family_of(module: Any) -> Family | None:
    """A subclass has its base's family, though it cannot be fused."""
    return next((FAMILIES[base.__module__] for base in type(module).__mro__ if base.__module__ in FAMILIES), None)


def is_decoder_layer(module: Any) -> bool:
    family = family_of(module)
    return family is not None and any(base.__name__ == f"{family.prefix}DecoderLayer" for base in type(module).__mro__)


def is_packed(module: Any) -> bool:
    return type(module) in (Linear, Experts)


def window_of(family: Family, config: Any, index: int) -> int | None:
    """How many keys a query sees, with its own."""
    is_sliding = config.layer_types[index] == "sliding_attention" if family.windows == "listed" else True
    return config.sliding_window if is_sliding and family.windows != "no" else None


def why_changed(module: Any, name: str, home: str) -> str | None:
    """None if the module runs nothing but the forward of a known class. `home` is where its family is defined."""
    kind = type(module)
    if not (kind.__module__ in (home, "transformers.activations") or kind in _OF_PYTORCH or is_packed(module)):
        return f"{name} is a {kind.__module__}.{kind.__name__}"
    if kind.__module__ == home and kind.__name__.endswith("Experts"):
        return f"{name} is not packed"
    if kind is Linear and module.activation is not None:
        return f"{name} has an activation"
    if "forward" in module.__dict__:
        return f"a forward has been set on {name}"
    if module._forward_pre_hooks or not all(map(_only_records, module._forward_hooks.values())):
        return f"{name} has a hook"
    if module.training and (getattr(module, "attention_dropout", 0) or getattr(module, "jitter_noise", 0)):
        return f"{name} adds noise while it trains, so call the model's eval()"
    return None


def why_tree_changed(module: Any, name: str, home: str) -> str | None:
    """`why_changed` for the module and all below it."""
    if reason := why_changed(module, name or "it", home):
        return reason
    if not is_packed(module):
        for child_name, child in module._modules.items():
            if reason := why_tree_changed(child, f"{name}.{child_name}" if name else child_name, home):
                return reason
    return None


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def _only_records(hook: Any) -> bool:
    """The first call that asks for attentions or hidden states leaves hooks behind, which serve only such calls."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
