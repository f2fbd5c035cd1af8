"""Converts a language model of transformers, compares it with one that holds the unpacked weights, and generates text.

It runs on the GPU if PyTorch has one, and otherwise on the simulator, in about a minute. It needs transformers.
"""

import argparse
import copy
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kachel

ALLOWED_ERROR = 1e-2


def holding_unpacked_weights(original: Any, converted: Any) -> tuple[Any, int]:
    """The original model, changed in place, and how many layers were converted."""
    layers = {name: layer for name, layer in converted.named_modules() if isinstance(layer, kachel.nn.Linear)}
    for name, layer in layers.items():
        dense, values = original.get_submodule(name), layer.weight.unpack()
        dense.weight.copy_(values if isinstance(dense, torch.nn.Linear) else values.T)  # GPT-2's Conv1D is [K, N]
    return original, len(layers)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
    parser.add_argument("--format", default="int8", help="as in kachel.pack (default: %(default)s)")
    parser.add_argument("--prompt", default="The Eiffel Tower is in")
    parser.add_argument("--tokens", type=int, default=1, help="how many to generate (default: %(default)s)")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        original = AutoModelForCausalLM.from_pretrained(arguments.model).to(device, torch.float16)
        model = kachel.nn.convert(copy.deepcopy(original), arguments.format)
    except (OSError, ValueError) as error:
        print(f"Cannot convert {arguments.model}: {error}", file=sys.stderr)
        return 2
    unpacked, layers = holding_unpacked_weights(original, model)
    print(f"{arguments.model}: {layers} layers as {arguments.format}, on {device}")

    prompt = tokenizer(arguments.prompt, return_tensors="pt").to(device)
    logits, expected = (each(**prompt).logits[0].float() for each in (model, unpacked))
    difference = float((logits - expected).norm() / expected.norm())
    token, expected_token = (tokenizer.decode(each[-1].argmax()) for each in (logits, expected))
    print(f"Difference of the logits: {difference:.2e}. Next token: {token!r}, and unpacked {expected_token!r}")
    if arguments.tokens > 1:
        print(tokenizer.decode(model.generate(**prompt, max_new_tokens=arguments.tokens, do_sample=False)[0]))
    return 0 if difference < ALLOWED_ERROR and token == expected_token else 1


if __name__ == "__main__":
    sys.exit(main())
