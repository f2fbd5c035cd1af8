"""Brings a checkpoint's names and layouts to a model's, by the mapping that transformers has for the model.

transformers renames tensors between file and module, and it also splits, stacks and permutes some. Its own converters
do that here: for a tensor on the values, and for quantised layers on the numbers of their rows.
"""

import copy
import dataclasses
import functools
import importlib.util
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._checkpoints import _stored
from .._checkpoints._layer import Layer
from .._checkpoints._tensor import Tensor
from .._plain import Array
from ._assembly import Assembly
from ._tensors import as_stored, from_array

# The fewest with which a converter that interleaves columns shows.
_PROBE_COLUMNS = 4


class Contents(NamedTuple):
    """Under the model's names. Each layer and tensor still carries the name that it has in its file, for messages."""

    layers: dict[str, Layer]
    tensors: dict[str, Tensor]
    experts: dict[str, Assembly]  # by the float weight that a converter would have made of them


def has_mapping(model: Any) -> bool:
    """Releases of transformers before 5 have none."""
    modeling = sys.modules.get("transformers.modeling_utils")
    is_theirs = modeling is not None and isinstance(model, modeling.PreTrainedModel)
    return is_theirs and importlib.util.find_spec("transformers.conversion_mapping") is not None


def rename(
    model: Any, stored: Contents, is_own: bool, shapes: Mapping[str, tuple[int, ...]], experts: Mapping[str, bool]
) -> tuple[Contents, Callable[[str], str]]:
    """Also gives a function that renames one name.

    `shapes` has all tensors that the model can take, with NAME.weight for a packed layer too. `experts` has the float
    weights of experts among them, and whether each is transposed.
    """
    if not has_mapping(model) or (is_own and _fits_as_it_is(stored, shapes)):
        return stored, lambda name: name
    renamer = _Renamer(model, shapes, is_own, experts)
    return renamer.rename(stored), lambda name: renamer.target_of(name)[0]


def _fits_as_it_is(stored: Contents, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """As a saved state_dict does, which has not been through the mapping."""
    return all(f"{name}.weight" in shapes for name in stored.layers) and all(
        shapes.get(name) == tensor.shape for name, tensor in stored.tensors.items()
    )


@dataclasses.dataclass(eq=False)
class _Conversion:
    """A converter of transformers, and its inputs, each with the pattern that it matched."""

    target: str  # the first, if there are several
    converter: Any
    sources: list[tuple[str, Any]] = dataclasses.field(default_factory=list)


class _Renamer:
    def __init__(
        self, model: Any, shapes: Mapping[str, tuple[int, ...]], is_own: bool, experts: Mapping[str, bool]
    ) -> None:
        from transformers import conversion_mapping, core_model_loading

        self._library = core_model_loading
        mapping = conversion_mapping.get_model_conversion_mapping(model)
        mapping = [each for each in mapping if not hasattr(each, "refuses_packed_layers")]
        self._renamings = [each for each in mapping if isinstance(each, core_model_loading.WeightRenaming)]
        self._converters = [each for each in mapping if isinstance(each, core_model_loading.WeightConverter)]
        self._model = _ModelInOutline(model.config, shapes)
        self._is_own, self._experts = is_own, experts
        self._prefix = model.base_model_prefix
        self._unused = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_unexpected or ()]
        # When transformers saved one of Kachel's layers, only the patterns that match its own tensors renamed it.
        self._suffix = f".{_stored.DESCRIPTION}" if is_own else ".weight"
        layers = [name.removesuffix(".weight") for name in shapes if name.endswith(".weight")]
        self._known = dict.fromkeys([*shapes, *(name + self._suffix for name in layers)], True)
        # Only the latest result is kept, for the tensors that come out of the same conversion.
        self._values_of = functools.lru_cache(maxsize=1)(self._convert_values)

    def rename(self, stored: Contents) -> Contents:
        result, conversions = Contents({}, {}, {}), dict[str, _Conversion]()
        items: list[tuple[str, Layer | Tensor]] = [(self._key_of(*each), each[1]) for each in stored.layers.items()]
        items += stored.tensors.items()
        for key, item in sorted(items, key=lambda pair: self._library.dot_natural_key(pair[0])):
            target, pattern = self.target_of(key)
            if target not in self._known:
                if not any(unused.search(target) for unused in self._unused):
                    _add(result, item.name, item)
            elif pattern is None:
                _add(result, self._layer_name(item, target) if isinstance(item, Layer) else target, item)
            else:
                converter = next(each for each in self._converters if pattern in each.source_patterns)
                conversions.setdefault(target, _Conversion(target, converter)).sources.append((pattern, item))
        for conversion in conversions.values():
            quantised = [item for _, item in conversion.sources if isinstance(item, Layer)]
            if quantised and conversion.target in self._experts:
                result.experts.update(self._assemble(conversion))
                continue
            for name, item in self._split_layer(conversion, quantised[0]) if quantised else self._tensors(conversion):
                _add(result, name, item)
        return result

    def _key_of(self, name: str, layer: Layer) -> str:
        """Other tools' stacked experts bear the name of the float tensor itself."""
        return name if len(layer.shape) == 3 and not self._is_own else name + self._suffix

    def target_of(self, key: str) -> tuple[str, str | None]:
        """As from_pretrained does, this keeps a name that the model has if the new one is unknown."""
        rename_key = self._library.rename_source_key
        target, pattern = rename_key(key, self._renamings, self._converters, self._prefix, self._known)
        # A rule that turns a file's bare NAME into NAME.weight also matches NAME.kachel, which it never renamed.
        target = target.replace(f".weight.{_stored.DESCRIPTION}", f".{_stored.DESCRIPTION}")
        return (key, None) if target not in self._known and key in self._known else (target, pattern)

    def _layer_name(self, layer: Layer, target: str) -> str:
        if target in self._experts and len(layer.shape) == 3:
            return target
        if not target.endswith(self._suffix):
            raise ValueError(
                f"{layer.origin}: layer {layer.name} is a part of {target} in the model, and only linear layers and "
                "the modules of transformers' experts interface can be packed there: use kachel.load"
            )
        return target.removesuffix(self._suffix)

    def _split_layer(self, conversion: _Conversion, layer: Layer) -> Iterator[tuple[str, Layer]]:
        name = self._layer_name(layer, conversion.target)
        where = f"{layer.origin}: layer {layer.name}"
        if len(conversion.sources) > 1:
            raise ValueError(f"{where} is joined with others into {name}, and Kachel cannot join quantised layers")
        probe = torch.arange(layer.shape[0] * _PROBE_COLUMNS, device="cpu").reshape(-1, _PROBE_COLUMNS)
        results = self._convert(dataclasses.replace(conversion, target=f"{name}.weight"), lambda _: probe)
        for target, moved in results.items():
            if moved.shape[1:] != probe.shape[1:] or not torch.equal(moved, probe[moved[:, 0] // _PROBE_COLUMNS]):
                raise ValueError(f"{where} has its columns rearranged in {target}, which its scales do not allow")
            yield target.removesuffix(".weight"), layer.rows((moved[:, 0] // _PROBE_COLUMNS).numpy())

    def _assemble(self, conversion: _Conversion) -> Iterator[tuple[str, Assembly]]:
        sources = [item for _, item in conversion.sources]
        if floats := [each for each in sources if not isinstance(each, Layer)]:
            raise floats[0].error(
                f"is not quantised, unlike other parts of {conversion.target}: experts need one format"
            )
        operations = conversion.converter.operations
        if len(sources[0].shape) == 3 and all(isinstance(each, self._library.Transpose) for each in operations):
            yield conversion.target, Assembly.of_stacked(self._oriented(sources[0], conversion.target, operations))
            return
        numbers = torch.arange(sum(math.prod(each.shape[:-1]) for each in sources) * _PROBE_COLUMNS, device="cpu")
        pieces = numbers.split([math.prod(each.shape[:-1]) * _PROBE_COLUMNS for each in sources])
        probes = {
            each: piece.reshape(*each.shape[:-1], _PROBE_COLUMNS) for each, piece in zip(sources, pieces, strict=True)
        }
        for target, moved in self._convert(conversion, probes.__getitem__).items():
            moved = moved.mT if self._experts.get(target) and moved.ndim == 3 else moved
            assembly = Assembly(sources, (moved[..., 0] // _PROBE_COLUMNS).numpy())
            whole_rows = numbers.reshape(-1, _PROBE_COLUMNS)[moved[..., 0] // _PROBE_COLUMNS]
            if target not in self._experts or moved.ndim != 3 or not torch.equal(moved, whole_rows):
                raise assembly.error(f"has its columns rearranged in {target}, which its scales do not allow")
            yield target, assembly

    def _oriented(self, layer: Layer, target: str, transposes: list[Any]) -> Layer:
        """A transpose that checks the dimensions leaves a square tensor as it is."""
        experts, *sides = self._model.get_parameter(target).shape
        in_model, flips = self._experts[target], sum(not each.check_dims for each in transposes)
        return layer.oriented((experts, *(sides[::-1] if in_model else sides)), in_model != bool(flips % 2))

    def _tensors(self, conversion: _Conversion) -> Iterator[tuple[str, Tensor]]:
        """A run on the meta device gives their shapes, so nothing is read yet."""
        first = conversion.sources[0][1]

        def read_bytes(target: str, start: int, count: int) -> Array:
            return as_stored(target, first.origin, self._values_of(conversion)[target]).read_bytes(start, count)

        for target, outline in self._convert(conversion, _on_meta).items():
            described = as_stored(f"{first.name}, as {target},", first.origin, outline)
            yield target, dataclasses.replace(described, read_bytes=functools.partial(read_bytes, target))

    def _convert_values(self, conversion: _Conversion) -> dict[str, Any]:
        return self._convert(conversion, lambda tensor: from_array(tensor.read()))

    def _convert(self, conversion: _Conversion, load: Callable[[Any], Any]) -> dict[str, Any]:
        converter, first = copy.deepcopy(conversion.converter), conversion.sources[0][1]
        for pattern, item in conversion.sources:
            converter.add_tensor(conversion.target, item.name, pattern, functools.partial(load, item))
        try:
            results = converter.convert(conversion.target, model=self._model, config=self._model.config)
        except (LookupError, RuntimeError, ValueError) as error:
            cause = f"{first.name} does not fit {conversion.target} in the model: {error}"
            raise ValueError(f"{first.origin}: {cause}") from error
        return {name: (each[0] if isinstance(each, list) else each).contiguous() for name, each in results.items()}


class _ModelInOutline:
    """What converters ask of a model. A real one has no parameter for a layer that is already packed."""

    def __init__(self, config: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.config = config
        self._shapes = shapes

    def get_parameter(self, name: str) -> Any:
        return torch.empty(self._shapes[name], device="meta")

    get_parameter_or_buffer = get_parameter


def _on_meta(tensor: Tensor) -> Any:
    return torch.empty(tensor.shape, dtype=getattr(torch, tensor.numpy_dtype().name), device="meta")


def _add(contents: Contents, name: str, item: Any) -> None:
    table: dict[str, Any] = contents.layers if isinstance(item, Layer) else contents.tensors
    if table.setdefault(name, item) is not item:
        raise ValueError(f"{item.origin}: both {table[name].name} and {item.name} stand for {name} in the model")
