"""Loads a quantised checkpoint.

`kachel.nn.load` reads all of it, with its own checks. transformers builds the model, works out the device_map and
computes the buffers that no file holds. It reads no tensor, as it sees an empty state_dict meanwhile.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.integrations.accelerate import get_device

from ..._checkpoints._checkpoint import Checkpoint
from ...nn._load import load
from ...nn._load_plan import LoadPlan, owner_of
from ._loading import Loading, stand_in


def _hide_tensors(module: Any, state_dict: dict[str, Any], *_: Any) -> None:
    state_dict.clear()


class Stored(Loading):
    def __init__(self, model: Any, entry: Path, files: list[Path], activations: str | None) -> None:
        super().__init__(model)
        self._entry, self._activations = entry, activations
        self._complete_outline()
        for name, buffer in list(model.named_non_persistent_buffers()):
            setattr(*owner_of(model, name), torch.empty_like(buffer, device="cpu"))
        copies = LoadPlan(model, Checkpoint(entry), []).copies
        copied = {name for _, names in copies for name in names}
        names = (name for name, _ in model.named_parameters(remove_duplicate=False))
        self.packed = {name for name in names if name not in copied and not name.endswith("bias")}
        copied_bytes = sum(math.prod(tensor.shape) * tensor.numpy_dtype().itemsize for tensor, _ in copies)
        packed_values = sum(each.numel() for name, each in model.named_parameters() if name in self.packed)
        self.element_size = max(sum(file.stat().st_size for file in files) - copied_bytes, 0) / max(packed_values, 1)

    def place(self, device_map: Mapping[str, Any]) -> None:
        model = self._model
        placed: dict[int, Any] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if id(tensor) not in placed:
                placed[id(tensor)] = self._placed(name, tensor, get_device(device_map, name))
            setattr(*owner_of(model, name), placed[id(tensor)])
        self._hiding = model.register_state_dict_post_hook(_hide_tensors)
        self._unused, model._keys_to_ignore_on_load_unexpected = model._keys_to_ignore_on_load_unexpected, {".*"}

    def _placed(self, name: str, tensor: Any, device: Any) -> Any:
        if name in self.packed:
            return stand_in(tensor, torch.zeros((), device=device))
        placed = torch.zeros_like(tensor, device=device)
        if isinstance(tensor, torch.nn.Parameter):
            placed = torch.nn.Parameter(placed, tensor.requires_grad)
        placed._is_hf_initialized = True
        return placed

    def finish(self) -> None:
        model = self._model
        self._hiding.remove()
        model._keys_to_ignore_on_load_unexpected = self._unused
        del model._weight_conversions  # It is empty, and save_pretrained should reverse the usual ones.
        load(model, self._entry, activations=self._activations)
