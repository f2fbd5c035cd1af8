"""Finds and replaces the linear layers of a model."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from .._weight import PackedWeight
from ._linear import Linear
from ._same_forward import computes_as_linear
from ._store import Store

Item = TypeVar("Item")

OTHER_MODEL = "build the model from the checkpoint's own config"

# What a subclass may define and still be replaced. Python itself adds names that begin with two underscores.
_DISPENSABLE_MEMBERS = ("forward", "reset_parameters", "extra_repr", "_abc_impl")
_INTERCEPTING_MEMBERS = ("__call__", "__getattr__", "__getattribute__", "__setattr__")
# Where accelerate, which is behind device_map, keeps the hook that it has wrapped a module's forward in.
_ACCELERATE_HOOK, _ACCELERATE_FORWARD = "_hf_hook", "_old_forward"


def is_conv1d(module: Any) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def why_not_replaceable(module: Any) -> str | None:
    """None for a float layer whose class computes what a `Linear` does."""
    kind = type(module).__name__
    if not (isinstance(module, torch.nn.Linear) or is_conv1d(module)):
        return f"{kind} is not a linear layer"
    if isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "MultiheadAttention never calls its out_proj"
    if {*module._parameters, *module._buffers, *module._modules} - {"bias"} != {"weight"}:
        return f"this {kind} holds more than a weight and a bias"
    if not is_plain_dense(module.weight):
        return f"the weight, a {type(module.weight).__name__}, is not a plain dense tensor"
    if type(module) is torch.nn.Linear or is_conv1d(module):
        return None
    if added := _added_members(type(module)):
        return f"{kind} adds {some(added)} to torch.nn.Linear"
    if not computes_as_linear(type(module), module.bias is not None):
        return f"the forward of {kind} may compute something else than that of torch.nn.Linear"
    return None


def is_plain_dense(tensor: Any) -> bool:
    has_own_operators = getattr(type(tensor), "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__
    return not has_own_operators and tensor.layout is torch.strided


def _added_members(subclass: type) -> list[str]:
    return [
        name
        for base in subclass.__mro__
        if base not in torch.nn.Linear.__mro__
        for name in vars(base)
        if name in _INTERCEPTING_MEMBERS or not (name.startswith("__") or name in _DISPENSABLE_MEMBERS)
    ]


def dense_weight(module: Any) -> Any:
    """[N, K]."""
    return module.weight.detach().t() if is_conv1d(module) else module.weight.detach()


def head_of(model: Any) -> list[str]:
    """In a model of transformers: the output embedding, or else the last linear layer outside the base model."""
    head = model.get_output_embeddings()
    if head is None:
        last = [each for each in model.modules() if isinstance(each, torch.nn.Linear | Linear)][-1:]
        head = next((each for each in last if each not in set(model.base_model.modules())), None)
    return [name for name, module in model.named_modules() if module is head]


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}: pass a torch.nn.Module")


def check_replaceable(
    name: str, module: Any, advice: str, why_not: Callable[[Any], str | None] = why_not_replaceable
) -> None:
    """Raises ValueError unless `packed_like` keeps all that the module does. The advice ends the message."""
    if reason := why_not(module) or _what_would_be_lost(module):
        raise ValueError(f"{name or 'model'} cannot be packed, since {reason}: {advice}")


def _what_would_be_lost(module: Any) -> str | None:
    forward = module.forward
    if getattr(getattr(forward, "func", None), "__module__", None) == "accelerate.hooks":
        forward = getattr(module, _ACCELERATE_FORWARD)
    if forward != type(module).forward.__get__(module):
        return "a forward of its own has been set on it"
    if any(hooks for name, hooks in vars(module).items() if "state_dict" in name and name.endswith("_hooks")):
        return "it has a hook on its state_dict, which will hold other tensors"
    if module._backward_hooks and not module._is_full_backward_hook:
        return "it has a hook from register_backward_hook, which would see other gradients"
    return None


def packed_like(dense: Any, weight: PackedWeight, store: Store | None = None) -> Linear:
    """A layer with the dense one's bias, mode, hooks and attributes. Tied layers pass the first one's store."""
    layer = Linear(weight, dense.bias)
    layer._store = Store(weight, dense.weight.dtype, is_conv1d(dense)) if store is None else store
    take_over(layer, dense)
    return layer


def take_over(layer: Any, dense: Any) -> None:
    """Gives a packed module the mode, hooks and attributes of the one that it replaces."""
    for module in (layer, *(each for each in layer.children() if isinstance(each, Store))):
        module.training = dense.training
    for name, value in vars(dense).items():
        # The tables of hooks themselves go over, so that a hook's handle can still remove it.
        holds_hooks = "_hook" in name and ("forward" in name or "backward" in name)
        if holds_hooks or not (hasattr(layer, name) or name in (_ACCELERATE_HOOK, _ACCELERATE_FORWARD)):
            layer.__dict__[name] = value
    if hook := getattr(dense, _ACCELERATE_HOOK, None):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, hook)


def replace(model: Any, layers: Mapping[str, Any]) -> None:
    """This cannot fail, so a caller that makes and checks all else first changes all or nothing."""
    for name, layer in layers.items():
        parent, _, child = name.rpartition(".")
        model.get_submodule(parent)._modules[child] = layer


def identity(parameter: Any) -> object:
    """Equal for tied parameters, which may be tied through their memory alone."""
    is_plain = type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided
    return (parameter.device, (is_plain and parameter.data_ptr()) or id(parameter))


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def parse_patterns(argument: str, patterns: Iterable[str]) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else list(patterns)
    if not all(isinstance(pattern, str) for pattern in listed):
        raise TypeError(f"{argument} is {patterns!r}: pass a list of names, such as ['lm_head']")
    return listed


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern is any run of whole parts of the dotted name. It may hold wildcards, as in a shell."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def matches_any(name: str, patterns: list[str]) -> bool:
    return any(matches(name, pattern) for pattern in patterns)


def with_progress(items: list[Item], verb: str, progress: bool | None, unit: str = "layer") -> Iterable[Item]:
    bar: Iterable[Item] = tqdm(items, desc=verb, unit=unit, disable=None if progress is None else not progress)
    return bar
