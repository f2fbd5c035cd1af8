"""Importing this tells transformers of Kachel's quantiser and attention, both under the name "kachel"."""

from . import _attention, _guard, _quantizer  # noqa: F401, since importing them registers them
from ._config import KachelConfig
from ._from_pretrained import from_pretrained

__all__ = ["KachelConfig", "from_pretrained"]
