"""Classifies pictures with a ResNet of transformers in fp16, once as it is, and once with Kachel's conv and pool.

It runs on the GPU if PyTorch has one, and otherwise on the simulator, which takes minutes. It needs transformers and
Pillow.
"""

import argparse
import functools
import sys
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageClassification

import kachel

# ImageNet's channels have these means and deviations.
MEANS, DEVIATIONS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def forward_by_kachel(module: Any) -> Any:
    """Gives None for a module that is neither a convolution nor a pool."""
    if isinstance(module, torch.nn.Conv2d):
        window = {name: getattr(module, name) for name in ("stride", "padding", "dilation", "groups")}
        return functools.partial(kachel.conv, w=module.weight, bias=module.bias, **window)
    if isinstance(module, torch.nn.MaxPool2d):
        return lambda x: kachel.pool(x, "max", module.kernel_size, stride=module.stride, padding=module.padding)
    if isinstance(module, torch.nn.AdaptiveAvgPool2d) and module.output_size == (1, 1):
        return lambda x: kachel.pool(x, "mean", x.shape[2:])
    return None


def pixels_of(path: str, side: int) -> Any:
    values = np.asarray(Image.open(path).convert("RGB").resize((side, side))) / 255
    return torch.from_numpy((values - MEANS) / DEVIATIONS)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="+")
    parser.add_argument("--model", default="microsoft/resnet-50", help="on the hub, or a folder")
    parser.add_argument("--side", type=int, default=224, help="to which the pictures are scaled (default: %(default)s)")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        x = torch.stack([pixels_of(path, arguments.side) for path in arguments.pictures])
        model = AutoModelForImageClassification.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        print(error, file=sys.stderr)
        return 2
    x, model = (
        x.to(device, torch.float16).movedim(-1, 1),
        model.to(device, torch.float16, memory_format=torch.channels_last),
    )
    expected = model(x).logits.float()
    replaced = {module: forward for module in model.modules() if (forward := forward_by_kachel(module))}
    for module, forward in replaced.items():
        module.forward = forward
    logits = model(x).logits.float()
    difference = float((logits - expected).norm() / expected.norm())
    print(f"Kachel ran {len(replaced)} layers on {device}. The logits differ by {difference:.1e}")
    for path, ours, theirs in zip(arguments.pictures, logits.argmax(-1), expected.argmax(-1), strict=True):
        print(f"{path}: {model.config.id2label[int(ours)]!r}, and by PyTorch {model.config.id2label[int(theirs)]!r}")
    return 0 if torch.equal(logits.argmax(-1), expected.argmax(-1)) else 1


if __name__ == "__main__":
    sys.exit(main())
