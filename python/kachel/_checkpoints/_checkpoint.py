"""A checkpoint's table of contents."""

import os
from collections.abc import Callable
from pathlib import Path

from . import _limits, _stored
from ._auto_round import AutoRound
from ._compressed_tensors import CompressedTensors
from ._files import find_entry, open_tensors
from ._fp8_mxfp4 import Fbgemm, Float8, Mxfp4, Mxfp8
from ._gptq_awq import Awq, Gptq
from ._modelopt import ModelOpt
from ._quark import Quark
from ._scheme import Scheme
from ._settings import Settings, find_settings
from ._tensor import Tensor

_SCHEMES: dict[str, Callable[[Settings], Scheme]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Float8,
    "fbgemm_fp8": Fbgemm,
    "mxfp8": Mxfp8,
    "mxfp4": Mxfp4,
    "modelopt": ModelOpt,
    "auto-round": AutoRound,
    "quark": Quark,
}
_NAMES_OF_CODES = (".weight", ".qweight", ".weight_packed", ".codes", "_blocks")


class Checkpoint:
    """Opening one reads only headers, so that most faults show before any time is spent, or any model is changed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.file = find_entry(Path(path))
        tensors, metadata = open_tensors(self.file)
        versions = {file: each[_stored.VERSION_KEY] for file, each in metadata.items() if _stored.VERSION_KEY in each}
        for file, version in versions.items():
            _stored.check_version(str(file), version)
        # Kachel's own layers describe themselves, whatever a config beside them says.
        self.is_own = bool(versions) or any(name.endswith(_stored.Stored.marks) for name in tensors)
        if self.is_own:
            self.layers = _stored.Stored().layers(tensors)
            _limits.check_unheld(str(self.file), {name: layer.unheld for name, layer in self.layers.items()})
        else:
            _limits.check_empty(str(self.file), {name: tensor.shape for name, tensor in tensors.items()})
            self.layers = self._scheme().layers(tensors)
        taken = {name for layer in self.layers.values() for name in layer.tensors}
        self.other_tensors = {
            name: tensor for name, tensor in tensors.items() if name not in taken and not _stored.is_placeholder(tensor)
        }
        for tensor in filter(_holds_codes, self.other_tensors.values()):
            raise tensor.error(f"holds codes of {tensor.dtype}, but their scales or description are missing or unknown")
        if not self.layers and not self.is_own:
            raise ValueError(f"{self.file} has no quantised layer of the scheme that the config beside it names")

    def _scheme(self) -> Scheme:
        settings = find_settings(self.file.parent)
        if settings is None:
            raise ValueError(
                f"{self.file} is not from kachel.save, and its folder has no config.json with a quantization_config: "
                "put the config that came with it there. If it is not quantised, use kachel.pack or kachel.nn.convert"
            )
        default = "modelopt" if "quant_algo" in settings.values else None
        return _SCHEMES[settings.choice("quant_method", _SCHEMES, default)](settings)


def _holds_codes(tensor: Tensor) -> bool:
    """Taken for an ordinary tensor, it would become a wrong weight."""
    return tensor.dtype.startswith("float8") or ("int" in tensor.dtype and tensor.name.endswith(_NAMES_OF_CODES))
