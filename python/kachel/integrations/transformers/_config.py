"""What from_pretrained takes as its quantization_config."""

from collections.abc import Iterable

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._pack_arguments import GroupSize, parse_activations, parse_flag, parse_format, parse_group_size
from ...nn._model import parse_patterns
from ...nn._saving import QUANT_METHOD


@register_quantization_config(QUANT_METHOD)
class KachelConfig(QuantizationConfigMixin):
    """With a format, from_pretrained packs each layer as it is read. Without one, it loads a packed model.

    Args:
        format: as in `kachel.nn.convert`, and so are `group_size`, `symmetric` and `activations`.
        skip: as in `kachel.nn.convert`. The default is the model's head, and [] packs that too.
    """

    def __init__(
        self,
        format: str | None = None,
        *,
        group_size: GroupSize | None = None,
        symmetric: bool = True,
        activations: str | None = None,
        skip: Iterable[str] | None = None,
        quant_method: str = QUANT_METHOD,
    ) -> None:
        if quant_method != QUANT_METHOD:
            raise ValueError(f"quant_method is {quant_method!r}: leave it out. kachel.nn.from_pretrained reads others")
        if format is not None:
            parse_format(format)
        elif (group_size, symmetric, skip) != (None, True, None):
            raise ValueError("group_size, symmetric and skip say how to quantise, and there is no format: give one")
        parse_group_size(group_size)
        parse_flag("symmetric", symmetric)
        parse_activations(activations)
        self.quant_method = quant_method
        self.format, self.group_size, self.symmetric, self.activations = format, group_size, symmetric, activations
        self.skip = None if skip is None else parse_patterns("skip", skip)
