"""The keys and values of a batch that is being generated."""

from collections.abc import Iterable
from typing import Any

import torch


class Cache:
    """Each layer has keys and values of [B, capacity, Hk, D], in which each sequence starts at 0, with no padding.

    transformers' caches keep the padding, so they go with a mask [B, columns] that is true for the tokens.
    """

    def __init__(self, heads: Iterable[tuple[int, int]], batch: int, capacity: int, like: Any) -> None:
        self.capacity = capacity
        self.layers = [[like.new_empty(batch, capacity, *each) for _ in range(2)] for each in heads]
        self._device = like.device

    def grow(self, capacity: int) -> None:
        """One array at a time, so that the old cache and the new one are never both there."""
        for pair in self.layers:
            for index, old in enumerate(pair):
                pair[index] = old.new_empty(len(old), capacity, *old.shape[2:])
                pair[index][:, : self.capacity] = old
        self.capacity = capacity

    def starts(self, batch: int) -> Any:
        """The first slot of each sequence."""
        return torch.arange(batch, device="cpu") * self.capacity

    def slots(self, mask: Any) -> Any:
        """Padding gets its sequence's last slot, which nothing reads before a token has been written there."""
        return self.starts(len(mask))[:, None] + torch.where(mask, mask.cumsum(1) - 1, self.capacity - 1)

    def take_from(self, theirs: Any, mask: Any) -> None:
        """Of a sliding layer they keep only the last columns, and attention gives the others a weight of 0."""
        slots = self.slots(mask).to(self._device)
        for pair, layer in zip(self.layers, theirs.layers, strict=True):
            for ours, held in zip(pair, (layer.keys, layer.values), strict=True):
                kept = slots[:, slots.shape[1] - held.shape[2] :]
                ours.zero_().flatten(0, 1)[kept] = held.transpose(1, 2).to(ours.dtype)

    def append_to(self, theirs: Any, mask: Any) -> None:
        """Gives them the mask's columns that they lack."""
        start = int(theirs.get_seq_length())
        if start == mask.shape[1]:
            return
        slots, is_padding = self.slots(mask)[:, start:].to(self._device), ~mask[:, start:, None, None].to(self._device)
        for index, pair in enumerate(self.layers):
            theirs.update(
                *(each.flatten(0, 1)[slots].masked_fill_(is_padding, 0).transpose(1, 2) for each in pair), index
            )
