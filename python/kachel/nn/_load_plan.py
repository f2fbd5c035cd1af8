"""Matches a checkpoint with a model. All that names and shapes can show is refused here, and nothing is changed.

No message suggests `ignore`. Kachel cannot know whether a tensor matters, and a model without one that does is wrong.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._checkpoints import _limits, _stored
from .._checkpoints._checkpoint import Checkpoint
from .._checkpoints._layer import INPUT_SCALES, Layer
from .._checkpoints._tensor import Tensor
from . import _model, _model_experts, _scaled
from ._experts import Experts
from ._float_experts import WEIGHTS
from ._linear import Linear
from ._load_activations import with_activations
from ._load_experts import StoredExperts, experts_in, places_of, take_experts
from ._model import OTHER_MODEL
from ._renaming import Contents, rename
from ._tensors import from_array

# Scales of activations and caches, which the model can do without, and constants that models now compute.
_NOT_NEEDED = re.compile(
    r"[._]((input|output)_(global_scale|scale(_2|_ub)?|zero_point)|activation_scale|qscale_act)$"
    r"|\.((q|k|v|kv)_(scale|zero_point)|rotary_emb\.inv_freq|position_ids|attn\.(masked_)?bias)$"
)


class LoadPlan:
    """All is under the model's names.

    Attributes:
        layers: the quantised layers.
        experts: the quantised experts, each with the names of the modules that share them.
        packed_already: the names of those that replace a packed weight.
        new_biases: by layer, those that the checkpoint has and the model lacks.
        activation_scales: by activation, its scales and the layer that takes its result.
        input_scales: by layer, the factors for its input.
        copies: each other tensor, and its names, which are several if it is tied.
    """

    def __init__(self, model: Any, checkpoint: Checkpoint, ignored: list[str], activations: str | None = None) -> None:
        self._model, self._origin, self._ignored = model, str(checkpoint.file), ignored
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._held = dict(model.named_parameters(remove_duplicate=False))
        self._held |= model.named_buffers(remove_duplicate=False)
        self._linear_shapes = _linear_shapes(self._modules)
        self._activations = _scaled.scalable_activations(model)
        self._refuse_offloading()
        self._experts = experts_in(self._modules)
        wanted, shapes = self._wanted(checkpoint), self._shapes()
        self._check_empty_shapes(wanted, set(shapes.values()))
        contents, renamed = rename(model, wanted, checkpoint.is_own, shapes, self._float_experts())
        self.experts = self._tie_experts(take_experts(self._experts, contents, renamed))
        self.layers, self._tensors = contents.layers, contents.tensors
        self._check_layers()
        self._check_ties()
        self.packed_already = [name for name in self.layers if isinstance(self._modules[name], Linear)]
        self.new_biases = self._take_new_biases()
        self.activation_scales = self._take_activation_scales()
        self.input_scales = self._read_input_scales()
        self.copies = self._take_copies()
        self._refuse_the_rest()
        self._refuse_to_outgrow_a_graph()
        others = checkpoint.other_tensors
        self.layers = {name: with_activations(layer, activations, others) for name, layer in self.layers.items()}
        for stored, _ in self.experts:  # A token is quantised once for all its experts, so their scales cannot serve.
            stored.weights["w1"] = with_activations(stored.weights["w1"], activations, {})

    def _refuse_offloading(self) -> None:
        for name, module in self._modules.items():
            if getattr(getattr(module, "_hf_hook", None), "offload", False):
                raise ValueError(
                    f"{name or 'model'} is offloaded by accelerate, which would put its old values back: "
                    "build the model without a device_map, on the meta device if it is large"
                )

    def _is_ignored(self, name: str) -> bool:
        return _model.matches_any(name, self._ignored)

    def _wanted(self, checkpoint: Checkpoint) -> Contents:
        """The scales of one of the model's activations are applied whatever `ignore` says."""
        for name in (*checkpoint.layers, *checkpoint.other_tensors):
            if len(name) > _limits.NAME_LENGTH:
                raise ValueError(f"{self._origin}: {name[:80]}... is longer than {_limits.NAME_LENGTH} characters")
        return Contents(
            {name: layer for name, layer in checkpoint.layers.items() if not self._is_ignored(name)},
            {
                name: tensor
                for name, tensor in checkpoint.other_tensors.items()
                if name.endswith(_scaled.ENDINGS) or not self._is_ignored(name)
            },
            {},
        )

    def _check_empty_shapes(self, contents: Contents, of_the_model: set[tuple[int, ...]]) -> None:
        """Matching takes work for each row, which must not be spent on a shape that only the file claims."""
        stored: list[Layer | Tensor] = [*contents.layers.values(), *contents.tensors.values()]
        _limits.check_empty(self._origin, {each.name: each.shape for each in stored if each.shape not in of_the_model})

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all tensors for which the model has a place."""
        shapes: dict[str, tuple[int, ...]] = {name + _scaled.SUFFIX: () for name in self._activations}
        for name, shape in self._linear_shapes.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        for name, module in self._experts.items():
            shapes |= places_of(name, module)
        return shapes | {name: tuple(tensor.shape) for name, tensor in self._held.items()}

    def _float_experts(self) -> dict[str, bool]:
        layouts = {name: _model_experts.layout_of(module) for name, module in self._experts.items()}
        return {f"{name}.{each.float_name(w)}": each.transposed for name, each in layouts.items() for w in WEIGHTS}

    def _tie_experts(self, found: dict[str, StoredExperts]) -> list[tuple[StoredExperts, list[str]]]:
        tied = []
        for names in _grouped((name, _home_of_experts(module)) for name, module in self._experts.items()):
            stored = [found[name] for name in names if name in found]
            if not stored and isinstance(self._modules[names[0]], Experts):
                raise ValueError(f"{self._origin} has no codes for {names[0]}, which is packed: load before converting")
            for part in WEIGHTS:
                _check_same_layers([each.weights[part] for each in stored])
            tied += [(first, names) for first in stored[:1]]
        return tied

    def _check_layers(self) -> None:
        for name, layer in self.layers.items():
            module, where = self._modules.get(name) if name else None, f"{layer.origin}: layer {layer.name}"
            if len(layer.shape) != 2:
                raise ValueError(f"{where} holds experts, which no module takes: use kachel.load and kachel.nn.Experts")
            if module is None:
                raise ValueError(f"{where} is not in the model: {OTHER_MODEL}")
            if not isinstance(module, Linear):
                _model.check_replaceable(where, module, f"{OTHER_MODEL}, and change its layers only after loading")
            if (shape := self._linear_shapes[name]) != layer.shape:
                raise ValueError(f"{where} has the shape {layer.shape}, and in the model {shape}: {OTHER_MODEL}")

    def _home_of(self, layer: str) -> object:
        """Equal for layers that will have one weight: tied packed ones, and those in a module with several names."""
        module = self._modules[layer]
        return module._store if isinstance(module, Linear) else owner_of(self._model, layer)

    def _check_ties(self) -> None:
        for names in _grouped((name, self._home_of(name)) for name in self._linear_shapes):
            stored = [self.layers[name] for name in names if name in self.layers]
            if not stored and isinstance(self._modules[names[0]], Linear):
                raise ValueError(f"{self._origin} has no codes for {names[0]}, which is packed: load before converting")
            _check_same_layers(stored)

    def _take_new_biases(self) -> dict[str, Any]:
        """Some tools store a bias for every layer that they quantise. Those that are all zero are dropped."""
        biases = {}
        for name, layer in self.layers.items():
            if self._modules[name].bias is None and (bias := self._tensors.pop(f"{name}.bias", None)):
                if bias.shape != layer.shape[:1]:
                    raise bias.error(f"has the shape {bias.shape}, and its layer calls for {layer.shape[:1]}")
                biases[name] = from_array(bias.read())
        return {name: bias for name, bias in biases.items() if bias.any()}

    def _take_activation_scales(self) -> dict[str, tuple[Any, str]]:
        taken = {}
        for name in self._activations:
            if tensor := self._tensors.pop(name + _scaled.SUFFIX, None):
                parent, _ = owner_of(self._model, name)
                beside = (name[: name.rfind(".") + 1] + child for child, _ in parent.named_children())
                by_width = {self._linear_shapes[each][1]: each for each in beside if each in self._linear_shapes}
                taken[name] = _scaled.read_scales(tensor, set(by_width)), by_width[tensor.shape[0]]
        return taken

    def _read_input_scales(self) -> dict[str, Any]:
        stored = {name: layer.input_scales for name, layer in self.layers.items() if layer.input_scales is not None}
        for name, tensor in stored.items():
            if type(module := self._modules[name]) not in (Linear, _scaled.ScaledLinear) and isinstance(module, Linear):
                raise tensor.error(f"scales the input of a {type(module).__name__}, which cannot do that")
        return {name: _scaled.read_input_scales(tensor) for name, tensor in stored.items()}

    def _take_copies(self) -> list[tuple[Tensor, list[str]]]:
        homes = set(map(self._home_of, self.layers))
        replaced = {f"{name}.weight" for name in self._linear_shapes if self._home_of(name) in homes}
        replaced |= {name + INPUT_SCALES for name in self.layers}
        experts = [name for _, names in self.experts for name in names]
        replaced |= {f"{name}.{attribute}" for name in experts for attribute in self._modules[name]._parameters}
        left = {name: (_model.identity(each), each.shape) for name, each in self._held.items() if name not in replaced}
        copies, missing = [], []
        for names in _grouped(left.items()):
            target = self._held[names[0]]
            if stored := [self._tensors.pop(name) for name in names if name in self._tensors]:
                _check_stored(stored, tuple(target.shape))
                copies.append((stored[0], names))
            elif self._is_saved(names[0]):
                missing.append(names[0])
            elif target.is_meta:
                raise ValueError(
                    f"{names[0]} is a buffer on the meta device, and checkpoints do not hold it: build the model with "
                    "real buffers, as accelerate.init_empty_weights() does"
                )
        if missing:
            tie = ", and call its tie_weights()" if hasattr(self._model, "tie_weights") else ""
            raise ValueError(f"{self._origin} lacks {_model.some(missing)}: {OTHER_MODEL}{tie}")
        return copies

    def _is_saved(self, name: str) -> bool:
        module, attribute = owner_of(self._model, name)
        left_out_by_transformers = getattr(self._model, "_keys_to_ignore_on_save", None) or ()
        return attribute not in module._non_persistent_buffers_set and name not in left_out_by_transformers

    def _refuse_the_rest(self) -> None:
        names = [tensor.name for tensor in self._tensors.values()]
        if extra := [name for name in names if not _NOT_NEEDED.search(name) and not self._is_ignored(name)]:
            raise ValueError(f"{self._origin} has {_model.some(extra)}, which the model lacks: {OTHER_MODEL}")

    def _refuse_to_outgrow_a_graph(self) -> None:
        added = [f"{name}.bias" for name in self.new_biases] + [
            name + _scaled.SUFFIX for name in self.activation_scales
        ]
        added += [name + INPUT_SCALES for name in self.input_scales if name + INPUT_SCALES not in self._held]
        if added and any(self._modules[name]._store.is_captured for name in self.packed_already):
            raise ValueError(
                f"{self._origin} adds {_model.some(added)} to a model that a CUDA graph has captured, and the graph "
                "could not follow: load into a new model, and capture that"
            )


def owner_of(model: Any, name: str) -> tuple[Any, str]:
    module, _, attribute = name.rpartition(".")
    return model.get_submodule(module), attribute


def _linear_shapes(modules: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """[N, K] of each layer that is packed, or may be."""
    return {
        name: tuple(module.weight.shape if isinstance(module, Linear) else _model.dense_weight(module).shape)
        for name, module in modules.items()
        if isinstance(module, Linear) or not _model.why_not_replaceable(module)
    }


def _grouped(keys: Iterable[tuple[str, object]]) -> Iterable[list[str]]:
    """The names that have the same key."""
    names: defaultdict[object, list[str]] = defaultdict(list)
    for name, key in keys:
        names[key].append(name)
    return names.values()


def _check_stored(tied: list[Tensor], shape: tuple[int, ...]) -> None:
    for tensor in tied:
        tensor.numpy_dtype()  # raises for one that cannot be read
        if tensor.shape != shape:
            raise tensor.error(f"has the shape {tensor.shape}, and in the model {shape}: {OTHER_MODEL}")
    first, *others = tied
    for other in others:
        pieces = zip(first.pieces(1), other.pieces(1), strict=False)
        if first.dtype != other.dtype or not all(np.array_equal(a, b) for (_, a), (_, b) in pieces):
            raise other.error(f"differs from {first.name}, to which the model ties it: untie them")


def _home_of_experts(module: Any) -> object:
    """Equal for experts that share their weights."""
    if isinstance(module, Experts):
        return module._stores
    return tuple(map(_model.identity, _model_experts.float_tensors(module).values()))


def _check_same_layers(tied: list[Layer]) -> None:
    for other in tied[1:]:
        if not _same_layers(tied[0], other):
            cause = f"layer {other.name} differs from {tied[0].name}, to which the model ties it"
            raise ValueError(f"{other.origin}: {cause}: {OTHER_MODEL}")


def _same_layers(first: Layer, second: Layer) -> bool:
    a, b = (
        {part: (array.dtype, array.tobytes()) for part, array in _stored.encode(layer.read()).items()}
        for layer in (first, second)
    )
    return a == b
