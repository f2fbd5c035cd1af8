"""The loop of greedy search and sampling, on a `Decoder`. transformers prepares the call, and has all other loops."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..._ops.row import topk
from ._decoder import Batch, Decoder, why_no_decoder
from ._families import SIXTEEN_BITS
from ._forward import CACHE_NAMES, cache_in
from ._graph import CAPTURING

_UNDERSTOOD = (*CACHE_NAMES, "attention_mask", "position_ids", "use_cache", "logits_to_keep")
# These concern the prompt alone, which the model's own forward then takes.
_OF_THE_PROMPT = ("inputs_embeds", "pixel_values", "token_type_ids", "mm_encoder_outputs")


class FastGenerate:
    """Goes before a language model's own class."""

    def _sample(
        self,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **keywords: Any,
    ) -> Any:
        options = logits_processor, stopping_criteria, generation_config
        if reason := why_no_decoder(self):
            warnings.warn(f"generate runs without a CUDA graph, since {reason}", stacklevel=1)
        elif not synced_gpus and _wants_only_tokens(generation_config, keywords):
            prompt = _Prompt(Decoder(self), input_ids, generation_config, keywords)
            if prompt.can_be_served():
                return _generate(self, prompt, *options, streamer)
        return super()._sample(input_ids, *options, synced_gpus, streamer, **keywords)  # type: ignore[misc]


def _given(keywords: dict[str, Any]) -> set[str]:
    absent: tuple[Any, ...] = (None, False, {})
    return {name for name, value in keywords.items() if isinstance(value, torch.Tensor) or value not in absent}


def _wants_only_tokens(config: Any, keywords: dict[str, Any]) -> bool:
    if config.output_attentions or config.output_hidden_states or config.is_assistant:
        return False
    return _given(keywords) <= {*_UNDERSTOOD, *_OF_THE_PROMPT} and keywords.get("position_ids") is not None


class _Prompt:
    """All that comes before the first new token, with what the caller's cache holds already."""

    def __init__(self, decoder: Decoder, tokens: Any, config: Any, keywords: dict[str, Any]) -> None:
        self.decoder, self.tokens, self._config, self._keywords = decoder, tokens, config, keywords
        self.cache = cache_in(keywords)
        self.returns_cache = self.cache is not None and bool(
            config.return_dict_in_generate or getattr(self.cache, "_is_user_defined", False)
        )
        self._past = 0 if self.cache is None else int(self.cache.get_seq_length())
        embeds, mask = keywords.get("inputs_embeds"), keywords.get("attention_mask")
        self._width = (tokens if embeds is None else embeds).shape[1]
        self._positions = keywords["position_ids"].cpu()
        if mask is None:
            columns = getattr(config, "_mask_length", self._past + self._width)
            mask = torch.ones(len(tokens), columns, device="cpu")
        self.mask = mask.cpu() != 0

    def _is_plain(self) -> bool:
        """Whether it is only tokens, the last of which give the first logits."""
        is_whole = not self._past and self._config.prefill_chunk_size is None
        return is_whole and not _given(self._keywords) & {*_OF_THE_PROMPT} and bool(self.mask[:, -1].all())

    def can_be_served(self) -> bool:
        mask, positions = self.mask, self._positions
        if mask.ndim != 2 or len(mask) != len(self.tokens) or not mask.numel() or mask.shape[1] <= self._past:
            return False
        if mask.shape[1] not in (self._width, self._past + self._width):
            return False
        if positions.shape not in (mask.shape, (1, mask.shape[1])) or positions.min() < 0:
            return False
        # transformers' window counts the padding between tokens, which the cache here leaves out.
        has_gaps = bool((mask[:, :-1] & ~mask[:, 1:]).any())
        return not (has_gaps and any(self.decoder.windows)) and self._fits_the_cache()

    def _fits_the_cache(self) -> bool:
        kind = type(self.cache).__name__
        for layer, window in zip(getattr(self.cache, "layers", ()), self.decoder.windows, strict=False):
            if kind == "DynamicCache" and getattr(layer, "sliding_window", window) != window:
                return False
        if kind == "DynamicCache":
            return not self.cache.offloading and bool(self._keywords.get("use_cache") or not self._past)
        return kind in ("NoneType", "StaticCache") and not self.returns_cache and self._is_plain()

    def start(self, model: Any, most_steps: int | None) -> tuple[Batch, Any]:
        """Gives the batch, and the logits of its first new tokens."""
        positions = self._positions.expand(self.mask.shape)
        if self._is_plain():
            batch = Batch(self.decoder, self.mask, positions, most_steps)
            return batch, batch.prefill(self.tokens)
        logits = model._prefill(self.tokens, self._config, dict(self._keywords)).logits[:, -1]
        batch = Batch(self.decoder, self.mask, positions, most_steps)
        batch.cache.take_from(self.cache, self.mask)
        return batch, logits


def _generate(model: Any, prompt: _Prompt, processors: Any, criteria: Any, config: Any, streamer: Any) -> Any:
    """Calls the processors, the criteria and the streamer as transformers' loop does, with the same arguments."""
    tokens, limit = prompt.tokens, criteria.max_length
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    padding = config._pad_token_tensor if any(hasattr(each, "eos_token_id") for each in criteria) else None
    padding = None if padding is None else padding.to(tokens.device)
    finished = torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)

    batch, logits = prompt.start(model, None if limit is None else limit - tokens.shape[1] - 1)
    with contextlib.closing(batch):
        while True:
            own_logits = logits.to(tokens.device, torch.float32, copy=True)
            processed = processors(tokens, own_logits)
            scores = None if scores is None else (*scores, processed)
            raw_logits = None if raw_logits is None else (*raw_logits, own_logits)
            chosen = _choose(processed, config.do_sample)
            chosen = chosen if padding is None else torch.where(finished, padding, chosen)
            tokens = torch.cat([tokens, chosen[:, None]], 1)
            finished = finished | criteria(tokens, scores)
            fetch = _start_fetching(finished, *([] if streamer is None else [chosen]))
            # The next step starts before the host knows that it is needed, so that the GPU never waits for Python.
            if limit is None or tokens.shape[1] < limit:
                logits = batch.step(chosen)
            finished_on_host, *chosen_on_host = fetch()
            if streamer is not None:
                streamer.put(*chosen_on_host)
            if finished_on_host.all():
                break
    if streamer is not None:
        streamer.end()
    if prompt.returns_cache:
        fed_back = tokens.shape[1] - prompt.tokens.shape[1] - 1
        batch.cache.append_to(prompt.cache, torch.nn.functional.pad(prompt.mask, (0, fed_back), value=True))
    return _as_dict(tokens, scores, raw_logits, prompt.cache) if config.return_dict_in_generate else tokens


def likeliest(scores: Any) -> Any:
    """PyTorch gives a row to one block, which for a large vocabulary takes 2% of a step."""
    is_ours = scores.is_cuda and scores.dtype in (torch.float32, *SIXTEEN_BITS)
    return topk(scores, 1)[1][:, 0].long() if is_ours else scores.argmax(-1)


def _choose(scores: Any, samples: bool) -> Any:
    if not samples:
        return likeliest(scores)
    with CAPTURING:
        return torch.multinomial(scores.softmax(-1), 1)[:, 0]


def _start_fetching(*tensors: Any) -> Callable[[], list[Any]]:
    """Gives a function that waits for copies on the host, and for no later work."""
    copies = [each.to("cpu", non_blocking=each.is_cuda, copy=True) for each in tensors]
    event = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def fetch() -> list[Any]:
        if event is not None:
            event.synchronize()
        return copies

    return fetch


def _as_dict(tokens: Any, scores: Any, logits: Any, cache: Any) -> Any:
    from transformers.generation import GenerateDecoderOnlyOutput as Output

    name = next(each for each in CACHE_NAMES if each in Output.__dataclass_fields__)
    return Output(sequences=tokens, scores=scores, logits=logits, **{name: cache})
