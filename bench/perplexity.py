"""The perplexity of a small language model with each format that kachel.pack can make. It needs no GPU.

The packed values are unpacked into the plain float32 model, so the figures show the formats' rounding and nothing else.
"""

import argparse
import math
import platform
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kachel
import timing

WINDOW = 1024

# Each has the arguments of pack, and the format of the 8-bit activations that it is also tried with.
PACKINGS: dict[str, tuple[dict[str, Any], str | None]] = {
    "int8": ({"format": "int8"}, "int8"),
    "fp8": ({"format": "fp8"}, "fp8"),
    "bf8": ({"format": "bf8"}, None),
    "nvfp4": ({"format": "nvfp4"}, None),
    "mxfp4": ({"format": "mxfp4"}, "fp8"),
    "int4": ({"format": "int4"}, "fp8"),
    "int4+zeros": ({"format": "int4", "symmetric": False}, "fp8"),
    "int4+two-level": ({"format": "int4", "activations": "int8"}, "int8"),
    "int4+two-level+zeros": ({"format": "int4", "activations": "int8", "symmetric": False}, "int8"),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="the default is Python's language reference")
    parser.add_argument("--windows", type=int, default=4, help=f"so many runs of {WINDOW} tokens, spread over the text")
    parser.add_argument("--packings", nargs="+", choices=PACKINGS, default=list(PACKINGS))
    parser.add_argument("--group-size", type=int, help="of int4")
    return parser.parse_args()


def windows_of(arguments: argparse.Namespace) -> list[Any]:
    text = arguments.text.read_text() if arguments.text else "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt", verbose=False).input_ids
    stride = tokens.shape[1] // arguments.windows
    if stride < WINDOW:
        raise SystemExit(f"The text has {tokens.shape[1]} tokens, too few for {arguments.windows} windows of {WINDOW}.")
    return [tokens[:, index * stride :][:, :WINDOW] for index in range(arguments.windows)]


def perplexity(model: Any, windows: list[Any]) -> str:
    losses = [float(model(window.to(model.device), labels=window.to(model.device)).loss) for window in windows]
    return f"{math.exp(sum(losses) / len(losses)):.2f}"


def with_quantised_inputs(model: Any, layers: list[Any], windows: list[Any], format: str) -> str:
    def rounded(_: Any, inputs: tuple[Any]) -> Any:
        quantized = kachel.quantize(inputs[0], format)
        return quantized.codes.float() * quantized.scales

    hooks = [layer.register_forward_pre_hook(rounded) for layer in layers]
    result = perplexity(model, windows)
    for hook in hooks:
        hook.remove()
    return f"{result} ({format})"


def main() -> None:
    torch.set_grad_enabled(False)
    arguments = parse_arguments()
    windows = windows_of(arguments)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    head = model.get_output_embeddings()
    layers = [each for each in model.modules() if isinstance(each, torch.nn.Linear) and each is not head]
    originals = [layer.weight.bfloat16() for layer in layers]
    print(f"{arguments.model}, {len(windows)} x {WINDOW} tokens, Python {platform.python_version()}", end="\n\n")
    first_row = ["bf16", perplexity(model, windows), ""]
    print(timing.markdown_table(["Weights", "Perplexity", "With 8-bit activations"], [first_row]), flush=True)
    for name in arguments.packings:
        options, x_format = PACKINGS[name]
        group_size = arguments.group_size if options["format"] == "int4" else None
        for layer, original in zip(layers, originals, strict=True):
            layer.weight.copy_(kachel.pack(original, group_size=group_size, **options).unpack())
        quantised = with_quantised_inputs(model, layers, windows, x_format) if x_format else ""
        print(f"| {name} | {perplexity(model, windows)} | {quantised} |", flush=True)


if __name__ == "__main__":
    main()
