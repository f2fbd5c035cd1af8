"""The hooks that from_pretrained calls. A `Loading` does the work."""

from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantizer

from ...nn._saving import QUANT_METHOD
from . import _files
from ._loading import Loading
from ._packing import Packing
from ._stored import Stored

# What an automatic device_map may fill. The rest is for one float weight, and for the scratch of packing it.
_SHARE_OF_MEMORY = 0.9


@register_quantizer(QUANT_METHOD)
class KachelQuantizer(HfQuantizer):
    is_trainable = True  # by adapters
    is_compileable = True

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._loading: Loading | None = None

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """It is called before the model is built, and again once an automatic device_map has been worked out."""
        if not isinstance(device_map, dict):
            return
        kinds = {"disk" if each == "disk" else torch.device(each).type for each in device_map.values()}
        if "disk" in kinds or ("cpu" in kinds and len(kinds) > 1) or {"cpu"} < set(device_map.values()):
            raise ValueError(
                f"device_map offloads a part of the model to the {'disk' if 'disk' in kinds else 'CPU'}, which packed "
                "layers do not allow: give the model more GPU memory, or choose a narrower format"
            )
        if self._loading is not None:
            self._loading.place(device_map)

    def update_device_map(self, device_map: Any) -> Any:
        """On the CPU the simulator would pack and run the model, so that has to be asked for where there is a GPU."""
        if device_map is None and torch.cuda.is_available():
            return {"": torch.device("cuda", torch.cuda.current_device())}
        return device_map

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        return {device: int(size * _SHARE_OF_MEMORY) for device, size in max_memory.items()}

    def _process_model_before_weight_loading(
        self, model: Any, device_map: Any = None, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "transformers cannot shard packed layers, so leave out distributed_config and tp_plan: use a "
                "device_map, or kachel.nn.ColumnParallelLinear and RowParallelLinear"
            )
        with torch.device("cpu"):  # The caller has made meta the default.
            self._loading = self._choose_loading(model, [Path(file) for file in checkpoint_files or ()])
            if not isinstance(device_map, str):
                self._loading.place(device_map or {"": "cpu"})

    def _choose_loading(self, model: Any, files: list[Path]) -> Loading:
        config, entry = self.quantization_config, _files.quantised_entry(files)
        if entry is None and self.pre_quantized:
            return Loading(model)  # Its config still names Kachel, but a merge of adapters has left no packed layer.
        if entry is None and config.format is None:
            raise ValueError("this checkpoint is not quantised, and there is no format: give one, such as 'int4'")
        if entry is None:
            return Packing(model, config)
        if config.format is not None and not self.pre_quantized:
            raise ValueError(f"{entry} is quantised already, and format is {config.format!r}: leave that out")
        return Stored(model, entry, files, config.activations)

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        is_packed = self._loading is not None and param_name in self._loading.packed
        return self._loading.element_size if self._loading and is_packed else int(param.element_size())

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return isinstance(self._loading, Packing) and param_name in self._loading.packed

    def get_quantize_ops(self) -> Any:
        return self._loading

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        return [] if isinstance(self._loading, Stored) else weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        # The model keeps this quantiser, which must not keep the weights.
        loading, self._loading = self._loading, None
        if loading is not None:
            loading.finish()
        if loading is not None and not loading.packed:
            self.remove_quantization_config(model)
        return model
