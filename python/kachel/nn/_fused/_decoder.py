"""A whole model from tokens to logits, on fused layers, Kachel's attention and a cache of its own."""

import functools
import inspect
from typing import Any

import torch

from ..._ops.attention import attention
from ._cache import Cache
from ._families import FAMILIES, SIXTEEN_BITS, has_global_hooks, why_changed, why_tree_changed, window_of
from ._forward import FusedForward
from ._graph import Replayed
from ._layer import Layer, norm_of
from ._steps import Places, Product, float_product

_EXACT_ATTENTION = ("eager", "sdpa", "flex_attention", "kachel")
_STEPS_OF_GENERATE = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_FEWEST_FREE_SLOTS = 512


def path_to_layers(model: Any) -> dict[str, Any]:
    """The modules whose forward leads to the layers, by name. The last one holds them."""
    path = {"the model": model, "model": model.model}
    if hasattr(model.model, "language_model"):
        path["model.language_model"] = model.model.language_model
    return path


def why_no_decoder(model: Any) -> str | None:
    """None if a `Decoder` computes what the model does now."""
    home, path = type(model).__module__, path_to_layers(model)
    *_, (name, stack) = path.items()
    ends = {f"{name}.{each}": stack._modules[each] for each in ("embed_tokens", "norm", "rotary_emb")}
    for each, module in (path | ends | {"lm_head": model.lm_head}).items():
        if reason := why_changed(module, each, home) or _why_patched(module, each):
            return reason
    for index, layer in enumerate(stack.layers):
        if not isinstance(layer, FusedForward):
            return f"{name}.layers.{index} is not fused"
        if reason := why_tree_changed(layer, f"{name}.layers.{index}", home):
            return reason
    if has_global_hooks():
        return "there is a hook on all modules"
    if replaced := [each for each in _STEPS_OF_GENERATE if each in vars(model)]:
        return f"the model's {replaced[0]} has been replaced"
    return _why_unusual(stack)


def _why_patched(module: Any, name: str) -> str | None:
    owner = next(base for base in type(module).__mro__ if "forward" in vars(base))
    is_own = inspect.unwrap(vars(owner)["forward"]).__module__ == owner.__module__
    return None if is_own else f"the class of {name} has been given another forward"


def _why_unusual(stack: Any) -> str | None:
    config, kinds = stack.config, str(stack.rotary_emb.rope_type)
    if stack.embed_tokens.weight.dtype not in SIXTEEN_BITS:
        return f"the model is in {stack.embed_tokens.weight.dtype}"
    if "dynamic" in kinds or "longrope" in kinds:
        return "the angles of its RoPE change with the length"
    if not getattr(config, "is_causal", True) or not all(layer.self_attn.is_causal for layer in stack.layers):
        return "its attention is not causal"
    if config._attn_implementation not in _EXACT_ATTENTION and "flash" not in str(config._attn_implementation):
        return f"its attention is {config._attn_implementation!r}"
    if len(stack.layers) != config.num_hidden_layers or not stack.layers:
        return f"it has {len(stack.layers)} layers, and its config {config.num_hidden_layers}"
    return None


class Decoder:
    """It refers to the model's tensors as they are now, so it serves one call of `generate`."""

    def __init__(self, model: Any) -> None:
        *_, stack = path_to_layers(model).values()
        family, config = FAMILIES[type(model).__module__], stack.config
        self.embed, self._rotary = stack.embed_tokens, stack.rotary_emb
        self.like = self.embed.weight.new_empty(0)
        self.layers = [Layer(layer, self.like.dtype) for layer in stack.layers]
        self.windows = [window_of(family, config, index) for index in range(len(self.layers))]
        self._sinks = [None if layer.sinks is None else layer.sinks.float() for layer in self.layers]
        self._table_keys = [(each,) for each in config.layer_types] if family.rope_by_layer_type else None
        self._head = Product([model.lm_head], self.like.dtype)
        self.has_float_head = type(model.lm_head) is torch.nn.Linear
        self.last_norm = norm_of(stack.norm, family, self._head)
        self._softcap = getattr(model.config, "final_logit_softcapping", None) if family.prefix == "Gemma3" else None

    def new_cache(self, batch: int, capacity: int) -> Cache:
        return Cache([(layer.kv_heads, layer.head_size) for layer in self.layers], batch, capacity, self.like)

    def tables(self, positions: int) -> list[list[Any]]:
        """Each layer's cosines and sines, as the model works them out."""
        keys, half = self._table_keys or [()] * len(self.layers), self.layers[0].head_size // 2
        every = torch.arange(positions, device=self.like.device)[None]
        tables = {key: [each[0, :, :half] for each in self._rotary(self.like, every, *key)] for key in set(keys)}
        return [tables[key] for key in keys]

    def attend(self, index: int, q: Any, keys: Any, values: Any, lengths: Any, starts: Any) -> Any:
        """`starts` says where each sequence's queries begin. Without it, each has one."""
        window, next_product = self.windows[index], self.layers[index].feed_forward.reader
        return attention(
            q[:, None] if starts is None else q,
            keys,
            values,
            scale=self.layers[index].scale,
            causal=True,
            window=None if window is None else (window - 1, None),
            sinks=self._sinks[index],
            cu_seqlens_q=starts,
            seqlens_k=lengths,
            prefetch=None if next_product is None or next_product.store is None else next_product.weight,
        ).flatten(1)

    def logits(self, normed: Any) -> Any:
        head = self._head.layers[0]
        logits = float_product(normed, head.weight, head.bias) if self.has_float_head else self._head(normed)
        return logits if self._softcap is None else (logits / self._softcap).tanh() * self._softcap


class Batch:
    """Sequences that each grow by one token a step. All that a step changes is on the device.

    Args:
        mask: bool [B, columns] on the host, which is true for the prompts' tokens.
        positions: [B, columns] on the host, for RoPE.
        most_steps: how many there can be, if that is known.
    """

    def __init__(self, decoder: Decoder, mask: Any, positions: Any, most_steps: int | None) -> None:
        self._decoder, self._mask, self._positions, self._most_steps = decoder, mask, positions, most_steps
        self._lengths, self._steps = mask.sum(1), 0
        self._longest = int(self._lengths.max())
        self._device = decoder.like.device
        self._tokens = torch.zeros(len(mask), dtype=torch.int64, device=self._device)
        self._replayed = Replayed(self._device)
        self.cache = decoder.new_cache(len(mask), self._capacity())
        self._lay_out()

    def prefill(self, tokens: Any) -> Any:
        """Gives the logits after each prompt. The padding is left out, and takes no time."""
        mask, ends = self._mask, self._lengths.cumsum(0)
        indices = (
            self._positions[mask],
            self.cache.slots(mask)[mask],
            self._lengths,
            torch.nn.functional.pad(ends, (1, 0)),
        )
        positions, slots, lengths, starts = (each.to(self._device, torch.int32) for each in indices)
        tokens, last = tokens.cpu()[mask].to(self._device), (ends - 1).to(self._device)
        residual, _ = self._through_layers(tokens, positions, slots, lengths, starts)
        return self._decoder.logits(self._decoder.last_norm(residual[last]))

    def step(self, tokens: Any) -> Any:
        """Takes each sequence's next token. The logits after them hold until the next step."""
        if self._longest + self._steps == self.cache.capacity:
            self._replayed.close()
            self.cache.grow(self._capacity())
            self._lay_out()
        self._steps += 1
        self._tokens.copy_(tokens)
        return self._replayed(self._step_on_the_device)

    def close(self) -> None:
        self._replayed.close()

    def _capacity(self) -> int:
        """A call may allow far more tokens than it makes. Growing by a half keeps the copies and captures few."""
        used = self._longest + self._steps
        free = max(_FEWEST_FREE_SLOTS, used // 2)
        return used + (free if self._most_steps is None else min(free, max(self._most_steps - self._steps, 1)))

    def _lay_out(self) -> None:
        """Makes all that depends on the capacity: the tables, and the last token's position, slot and length."""
        lengths, positions = self._lengths + self._steps, self._positions[:, -1] + self._steps
        self._tables = self._decoder.tables(int(self._positions.max()) + 1 + self.cache.capacity - self._longest)
        counters = torch.stack([positions, self.cache.starts(len(lengths)) + lengths - 1, lengths])
        self._counters = counters.to(self._device, torch.int32)

    def _step_on_the_device(self) -> Any:
        self._counters += 1
        positions, slots, lengths = self._counters
        return self._decoder.logits(self._through_layers(self._tokens, positions, slots, lengths, None)[1])

    def _through_layers(self, tokens: Any, positions: Any, slots: Any, lengths: Any, starts: Any) -> tuple[Any, Any]:
        """Of a prompt only the last row needs the last norm, so that is left to the caller."""
        decoder = self._decoder
        norms = [*(layer.first_norm for layer in decoder.layers[1:]), decoder.last_norm if starts is None else None]
        residual = decoder.embed(tokens)
        normed = decoder.layers[0].first_norm(residual)
        for index, layer in enumerate(decoder.layers):
            cos, sin = self._tables[index]
            keys, values = self.cache.layers[index]
            attend = functools.partial(decoder.attend, index, keys=keys, values=values, lengths=lengths, starts=starts)
            places = Places(cos, sin, positions, keys, values, slots)
            residual, normed = layer(residual, normed, places, attend, norms[index])
        return residual, normed
