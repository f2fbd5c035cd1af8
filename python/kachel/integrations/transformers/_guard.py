"""Stops from_pretrained where it would pass over packed layers, and leave them random.

That is so for a folder whose config does not name Kachel. transformers applies its "legacy" renamings to the tensors of
every model, so one more of those sees each name.
"""

from typing import Any

from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ..._checkpoints import _stored

_ENDING = f".{_stored.DESCRIPTION}"


class _Guard(WeightRenaming):
    __slots__ = ()
    refuses_packed_layers = True

    def rename_source_key(self, source_key: str, *_: Any, **__: Any) -> tuple[str, None]:
        if source_key.endswith(_ENDING):
            raise ValueError(
                f"{source_key.removesuffix(_ENDING)} is a packed layer of Kachel's, which this call would leave "
                "random: use kachel.nn.from_pretrained, or pass quantization_config=kachel.nn.KachelConfig()"
            )
        return source_key, None


_LEGACY = [*get_checkpoint_conversion_mapping("legacy"), _Guard(f"\\{_ENDING}$", _ENDING)]
register_checkpoint_conversion_mapping("legacy", _LEGACY, overwrite=True)
