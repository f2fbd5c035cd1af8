"""Fuses the decoder layers of a language model, and makes its `generate` replay a CUDA graph."""

import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from .. import _model
from .._joined import join, joined_store
from .._linear import Linear
from ._decoder import why_no_decoder
from ._families import FAMILIES, SIXTEEN_BITS, family_of, is_decoder_layer, why_tree_changed
from ._forward import FusedForward
from ._generate import FastGenerate
from ._layer import GATE_UP, QKV
from ._trial import why_different


def fuse(model: Any, *, progress: bool | None = None) -> Any:
    """Makes a converted or loaded language model of transformers fast, in place, and returns it.

    Each decoder layer then takes few launches, and `generate` replays a CUDA graph for each step. The modules keep
    their names, so the model saves and loads as before. A layer that may compute something else than its family's, as
    with a hook or a LoRA, stays as it is, and a warning says so.

    Args:
        model: a model of the families Llama, Mistral, Qwen2, Qwen3, Gemma 3, Qwen3-MoE, Mixtral or gpt-oss, or a module
            that holds one. Its other tensors are in bfloat16 or float16.
        progress: whether to show a progress bar. By default only on a terminal.
    """
    _model.check_model(model)
    layers = [(name, module) for name, module in model.named_modules() if is_decoder_layer(module)]
    users = Counter(each._store for _, each in model.named_modules(remove_duplicate=False) if isinstance(each, Linear))
    shared = {store for store, count in users.items() if count > 1}
    del users  # It would keep the weights that are joined alive.
    findings: defaultdict[str, list[str]] = defaultdict(list)
    for name, layer in _model.with_progress(layers, "Fusing", progress):
        for finding in _fuse_layer(layer, shared):
            findings[finding].append(name or "the model")
    lines = [f"{_model.some(names)}: {finding}" for finding, names in findings.items()]
    if not layers:
        known = ", ".join(family.prefix for family in FAMILIES.values())
        lines.append(f"{type(model).__name__} stays as it is, since it has no decoder layer of {known}")
    for module in model.modules():
        if _generates(module) and (reason := _speed_up_generate(module)):
            lines.append(f"generate will run without a CUDA graph, since {reason}")
    if lines:
        warnings.warn(
            "Kachel has not fused all of this model:" + "".join(f"\n  {each}" for each in lines), stacklevel=2
        )
    return model


def _fuse_layer(layer: Any, shared: set[Any]) -> list[str]:
    """Gives what the user should know."""
    if reason := _why_not_fusable(layer):
        return [f"left as it is, since {reason}"]
    _extend(layer, FusedForward)
    groups = [(layer.self_attn, QKV)] + [(layer.mlp, GATE_UP)] * hasattr(layer.mlp, GATE_UP[0])
    reasons = {names: _join(parent, names, shared) for parent, names in groups}
    return [f"{', '.join(names)} stay apart, since {reason}" for names, reason in reasons.items() if reason]


def _why_not_fusable(layer: Any) -> str | None:
    home = next(base.__module__ for base in type(layer).__mro__ if base.__module__ in FAMILIES)
    if reason := why_tree_changed(layer, "", home):
        return reason
    weight = layer.input_layernorm.weight
    if weight.dtype not in SIXTEEN_BITS:
        return f"it is in {weight.dtype}, and not in bfloat16 or float16"
    return why_different(layer, len(weight))


def _join(parent: Any, names: Sequence[str], shared: set[Any]) -> str | None:
    layers = [getattr(parent, name) for name in names]
    if joined_store(layers) is not None:
        return None
    if not all(isinstance(layer, Linear) for layer in layers):
        return "not all are packed: convert or load the model first"
    if any(layer._store in shared for layer in layers):
        return "one shares its weight with another layer"
    try:
        join(layers, gated=names == GATE_UP)
    except ValueError as error:
        return f"concat refuses them: {error}"
    return None


def _generates(module: Any) -> bool:
    return family_of(module) is not None and hasattr(module, "_sample") and hasattr(module, "lm_head")


def _speed_up_generate(model: Any) -> str | None:
    """Each call checks the model anew, so it is fast as soon as the reason has gone."""
    if type(model).__module__ not in FAMILIES:
        return f"the model is a {type(model).__module__}.{type(model).__name__}"
    _extend(model, FastGenerate)
    return why_no_decoder(model)


def _extend(module: Any, extension: type) -> None:
    if not isinstance(module, extension):
        module.__class__ = _extended(module.__class__, extension)


@functools.cache
def _extended(base: type, extension: type) -> type:
    """A subclass under its base's name, by which transformers looks a class up and records it in a saved config.

    A method that is set on the instance would not do: `generate` takes its loop from the class, and the cycle would
    keep a deleted model in the GPU's memory.
    """

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_extended, (base, extension), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (extension, base), names | {"__reduce_ex__": reduce})


def _new_extended(base: type, extension: type) -> Any:
    return object.__new__(_extended(base, extension))
