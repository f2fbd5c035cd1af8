"""PyTorch modules on packed weights.

model = kachel.nn.convert(model, "int4")  # quantises a model's linear layers
model = kachel.nn.load(model, folder)     # or takes them from a quantised checkpoint
model = kachel.nn.fuse(model)             # makes a language model generate fast
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from ._convert import convert
from ._experts import Experts
from ._fused._fuse import fuse
from ._linear import Linear
from ._load import load
from ._parallel import ColumnParallelLinear, ParallelExperts, RowParallelLinear
from ._warm_up import warm_up

__all__ = [
    "ColumnParallelLinear",
    "Experts",
    "Linear",
    "ParallelExperts",
    "RowParallelLinear",
    "convert",
    "fuse",
    "load",
    "warm_up",
]

# These need an optional library, so each is imported at its first use.
_HOST_OF = {"KachelConfig": "transformers", "from_pretrained": "transformers"}
_HOST_OF |= dict.fromkeys(["add_lora", "load_lora", "merge_lora"], "peft")

if _typing.TYPE_CHECKING:
    from ..integrations.peft import add_lora as add_lora
    from ..integrations.peft import load_lora as load_lora
    from ..integrations.peft import merge_lora as merge_lora
    from ..integrations.transformers import KachelConfig as KachelConfig
    from ..integrations.transformers import from_pretrained as from_pretrained
else:

    def __getattr__(name: str) -> object:
        if name in _HOST_OF:
            return getattr(_importlib.import_module(f"..integrations.{_HOST_OF[name]}", __name__), name)
        raise AttributeError(f"module 'kachel.nn' has no attribute {name!r}")


# A program that uses both gets the attention and the guard against random layers without asking.
if getattr(_sys.modules.get("transformers"), "__version__", "").startswith("5."):
    _importlib.import_module("..integrations.transformers", __name__)
