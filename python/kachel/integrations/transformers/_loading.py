"""What the two ways of loading share."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ...nn._load_plan import owner_of


class Loading:
    """One call of from_pretrained. This class itself leaves all to transformers.

    Attributes:
        packed: the names of the float parameters that will be replaced.
        element_size: about how many bytes each of their values will take.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.packed: set[str] = set()
        self.element_size = 0.0

    def place(self, device_map: Mapping[str, Any]) -> None:
        """Comes before transformers reads any tensor."""

    def finish(self) -> None:
        """Comes after transformers has done all else."""

    def _complete_outline(self) -> None:
        """Gives the parameters, which are still on the meta device, the types and ties that loading would give them."""
        model = self._model
        for pattern, dtype in model._get_dtype_plan(model.config.dtype).items():
            for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
                if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                    tensor.data = tensor.data.to(dtype)
        for target, source in model.all_tied_weights_keys.items():
            setattr(*owner_of(model, target), getattr(*owner_of(model, source)))


def stand_in(like: Any, value: Any) -> Any:
    """A parameter that takes no memory. With it, transformers and accelerate see a finished model on its devices."""
    parameter = torch.nn.Parameter(value.to(like.dtype).expand(like.shape), requires_grad=False)
    parameter._is_hf_initialized = True
    return parameter
