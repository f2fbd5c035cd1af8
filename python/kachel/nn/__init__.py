"""PyTorch modules on packed weights.

model = kachel.nn.convert(model, "int4")  # quantises a model's linear layers
model = kachel.nn.load(model, folder)     # or takes them from a quantised checkpoint
"""

from ._convert import convert
from ._experts import Experts
from ._linear import Linear
from ._load import load
from ._parallel import ColumnParallelLinear, ParallelExperts, RowParallelLinear

__all__ = ["ColumnParallelLinear", "Experts", "Linear", "ParallelExperts", "RowParallelLinear", "convert", "load"]
