"""From the files that transformers has found to the path that Kachel reads."""

from pathlib import Path

from ..._checkpoints import _stored
from ..._checkpoints._files import open_tensors, read_json
from ..._checkpoints._settings import find_settings
from ...nn._saving import QUANT_METHOD


def quantised_entry(files: list[Path]) -> Path | None:
    """The only file, or the index of the shards. None if they hold no quantised layers."""
    if not files:
        return None
    settings = find_settings(files[0].parent)
    if settings is not None and settings.values.get("quant_method") != QUANT_METHOD:
        return _entry(files[0])
    names = (name for file in files if file.suffix == ".safetensors" for name in open_tensors(file)[0])
    return _entry(files[0]) if any(name.endswith(_stored.Stored.marks) for name in names) else None


def _entry(first: Path) -> Path:
    """A folder may hold several variants of a model, each with its own index."""
    for index in sorted(first.parent.glob("*.safetensors.index*.json")):
        shards = read_json(index).get("weight_map")
        if isinstance(shards, dict) and first.name in shards.values():
            return index
    return first
