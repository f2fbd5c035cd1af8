"""One call from a model's name to a packed model."""

import copy
import os
from collections.abc import Iterable
from typing import Any

import transformers
from transformers.utils import cached_file

from ..._checkpoints._settings import _OWN_FILES
from ..._pack_arguments import GroupSize
from ...nn._saving import configs_of
from ._config import KachelConfig

_OF_THE_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_OF_REMOTE_CODE = ("code_revision", "trust_remote_code")


def from_pretrained(
    name: str | os.PathLike[str],
    format: str | None = None,
    *,
    group_size: GroupSize | None = None,
    symmetric: bool = True,
    activations: str | None = None,
    skip: Iterable[str] | None = None,
    model_class: Any = None,
    **options: Any,
) -> Any:
    """Loads a model of transformers with packed layers, on the GPU if there is one.

    Args:
        name: a folder, or a model on the hub.
        format: as in `KachelConfig`, and so are the next four. Without it the checkpoint must be quantised, in any
            scheme that `kachel.load` reads, and keeps its own codes.
        model_class: such as AutoModel. The default is the class that the checkpoint names, or AutoModelForCausalLM.
        options: for that class's from_pretrained, such as dtype, device_map, attn_implementation and revision.
    """
    if "quantization_config" in options:
        raise TypeError("quantization_config is given: pass its format and its other settings as arguments here")
    of_the_hub = {key: options[key] for key in _OF_THE_HUB if key in options}
    config = copy.deepcopy(options.pop("config", None))
    if not isinstance(config, transformers.PreTrainedConfig):
        of_remote_code = {key: options[key] for key in _OF_REMOTE_CODE if key in options}
        config = transformers.AutoConfig.from_pretrained(config or name, **of_the_hub, **of_remote_code)
    # transformers would refuse ours beside another scheme. The loader finds that again in the folder's own files.
    for each in configs_of(config):
        vars(each).pop("quantization_config", None)
    ours = KachelConfig(format, group_size=group_size, symmetric=symmetric, activations=activations, skip=skip)
    for file in ("config.json", *_OWN_FILES):
        cached_file(name, file, _raise_exceptions_for_missing_entries=False, **of_the_hub)
    model_class = model_class or _class_named_in(config)
    return model_class.from_pretrained(name, config=config, quantization_config=ours, **options)


def _class_named_in(config: Any) -> Any:
    """Remote code has classes of its own, even where transformers has one of the same name."""
    named = getattr(transformers, (config.architectures or [""])[0], None)
    return named if getattr(named, "config_class", None) is type(config) else transformers.AutoModelForCausalLM
