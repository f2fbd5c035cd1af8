"""Packs each layer's weight as transformers reads it, so that only one float weight is in memory at a time."""

from typing import Any

from ..._weight import PackedWeight, pack
from ...nn import _convert, _model, _model_experts
from ...nn._float_experts import WEIGHTS
from ...nn._load_plan import owner_of
from ...nn._report import report_unpacked
from ...nn._saving import prepare_for_saving
from ...nn._tensors import aligned
from ._config import KachelConfig
from ._loading import Loading, stand_in

_CODE_BYTES = {"bf16": 2, "fp16": 2, "int4": 0.5, "mxfp4": 0.5, "nvfp4": 0.5}
_SCALE_BYTES = 1 / 16  # for each value, which covers groups from 32 up


class Packing(Loading):
    """To transformers it is also the last operation in the conversion of each such weight."""

    def __init__(self, model: Any, config: KachelConfig) -> None:
        super().__init__(model)
        self._config = config
        self._complete_outline()
        self._skip = _model.head_of(model) if config.skip is None else config.skip
        self._ties = {name: names for names in _convert._names_by_weight(model, self._skip) for name in names}
        for name in self._ties:
            module = model.get_submodule(name)
            kind = _model_experts if _model_experts.uses_interface(module) else _model
            kind.check_replaceable(name, module, "list the layer in skip")
            self.packed |= {f"{name}.{attribute}" for attribute in _convert._weights_of(module)}
        self.element_size = _CODE_BYTES.get(str(config.format), 1) + _SCALE_BYTES
        self._weights: dict[str, PackedWeight] = {}

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Any]:
        """A converter may have split one tensor of the file into several, of which only some are packed."""
        return {name: self._pack(name, each) if name in self.packed else each for name, each in tensors.items()}

    def _pack(self, name: str, values: Any) -> Any:
        values = values[0] if isinstance(values, list) else values
        module, attribute = owner_of(self._model, name)
        if values.shape != (outline := getattr(module, attribute)).shape:
            shapes = f"{tuple(values.shape)} in the checkpoint, and {tuple(outline.shape)} in the model"
            raise ValueError(f"{name} has the shape {shapes}")
        if _model_experts.uses_interface(module):
            layout = _model_experts.layout_of(module)
            part = next(each for each in WEIGHTS if layout.float_name(each) == attribute)
            self._weights[name] = _model_experts.pack_experts(layout, part, values, self._pack_matrix)
        else:
            self._weights[name] = self._pack_matrix(values.t() if _model.is_conv1d(module) else values)
        # transformers compares weights before it ties them, so those that differ get stand-ins that differ.
        return stand_in(outline, values.mean())

    def _pack_matrix(self, values: Any, gated: bool = False) -> PackedWeight:
        options = {name: getattr(self._config, name) for name in ("format", "group_size", "symmetric", "activations")}
        return pack(aligned(values), gated=gated, **options)

    def finish(self) -> None:
        model = self._model
        for names in _convert._names_by_weight(model, self._skip):
            layers = self._packed_layers(names)
            for layer in layers.values():
                layer.activations = self._config.activations
            _model.replace(model, layers)
        prepare_for_saving(model)
        report_unpacked(model, lambda name: _convert._why_left(model, name), self._skip)

    def _packed_layers(self, names: list[str]) -> dict[str, Any]:
        """None of them if the checkpoint lacks the layer, which then has new values, and is there to be trained."""
        model, tied = self._model, (*names, *self._ties.get(names[0], ()))
        weights = {
            attribute: next(filter(None, (self._weights.get(f"{name}.{attribute}") for name in tied)), None)
            for attribute in _convert._weights_of(model.get_submodule(names[0]))
        }
        found = [each for each in weights.values() if each is not None]
        if not found:
            return {}
        if len(found) < len(weights):
            raise ValueError(f"the checkpoint has only one of {' and '.join(weights)} for {names[0]}: it needs both")
        if len(found) == 1:
            return _convert._convert_tied(model, names, lambda _: found[0])
        return _model_experts.tied_like(model, names, *found)
