"""Describes calls of attention, draws them at random, and makes their arrays, with NaN wherever nothing may be read."""

import itertools
import math
import random
from dataclasses import dataclass, replace

import torch

FP8 = torch.float8_e4m3fn
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
LAYOUTS = ["dense", "transposed", "sliced", "shifted", "scattered"]
MARGIN = 256


@dataclass(frozen=True)
class Case:
    # These may each need a kernel of their own.
    dtype: torch.dtype = torch.bfloat16
    d: int = 64
    dv: int | None = None
    packed: bool = False  # The queries are, and so are keys that have no pages.
    cache: str | None = None  # "plain" or "paged"
    fp8: str | None = None  # with scales for "heads", "one" in all, or "none"
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    softcap: float | None = None
    bias: torch.dtype | None = None
    alibi: str | None = None  # for "heads", or for the "batch" too
    sinks: bool = False
    dropout: float = 0.0
    lse: bool = True
    layout: str = "dense"
    # These are sizes and values.
    q_lengths: tuple[int, ...] = (37, 37)
    k_lengths: tuple[int, ...] = (70, 70)
    heads: int = 2
    kv_heads: int = 1
    page_size: int = 16
    spare_pages: int = 2
    align: str = "bottom_right"
    scale: float | None = None
    bias_dims: str = "bhqk"  # Along the others it is broadcast.
    seed: int = 0

    def but(self, **changes):
        return replace(self, **changes)


def bits_of(tensor):
    return tensor.view(INTEGERS[tensor.element_size()])


def poisoned(shape, dtype, device):
    """All bits are set, which is a NaN in each float type, and -1 as an index."""
    count = math.prod(shape) * dtype.itemsize
    return torch.full((count,), 255, dtype=torch.uint8, device=device).view(dtype).view(shape)


def placed(values, layout, draw):
    """Copies the values into the middle of poisoned memory."""
    order = list(range(values.dim()))
    if layout == "transposed":
        pair = slice(-3, -1) if len(order) > 2 else slice(None)
        order[pair] = order[pair][::-1]
    elif layout == "scattered":
        draw.shuffle(order)
    strides, stride = [0] * len(order), 2 if layout == "scattered" else 1
    for dim in reversed(order):
        strides[dim] = stride
        stride *= max(values.shape[dim], 1)
        stride = {"sliced": stride // 16 * 16 + 16, "shifted": stride + 1}.get(layout, stride)
    start = MARGIN + (layout == "shifted")
    view = poisoned([start + stride + MARGIN], values.dtype, values.device).as_strided(values.shape, strides, start)
    bits_of(view).copy_(bits_of(values))
    return view


def assert_only_elements_written(view):
    """For a result that `placed` has made. It overwrites the elements."""
    bits_of(view).copy_(bits_of(poisoned(view.shape, view.dtype, view.device)))
    memory = torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage())
    assert bool((memory == 255).all()), "memory around or between the elements of the result has changed"


class Builder:
    """With `flat`, all scores are equal and a value marks its key's place, so a result counts the visible keys."""

    def __init__(self, case, device, flat):
        self.case, self.device, self.flat = case, device, flat
        self.draw = random.Random(case.seed)
        self.generator = torch.Generator(device).manual_seed(case.seed)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, device=self.device)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator, device=self.device)

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def queries(self):
        case = self.case
        tokens = (sum(case.q_lengths),) if case.packed else (len(case.q_lengths), case.q_lengths[0])
        q = self.normal(*tokens, case.heads, case.d) * (0 if self.flat else self.draw.choice([1, 1, 3]))
        cumulative = {"cu_seqlens_q": self.indices([0, *itertools.accumulate(case.q_lengths)])} if case.packed else {}
        return {"q": q.to(case.dtype), **cumulative}

    def rows_of(self, name, length):
        """Gives one sequence's k or v as it is stored, as integers."""
        case = self.case
        cols = case.d if name == "k" else case.dv or case.d
        values = self.normal(length, case.kv_heads, cols) * (1 if case.fp8 in (None, "none") else 16)
        if self.flat and name == "v":
            places = torch.arange(length, device=self.device)[:, None, None] % cols
            values = (places == torch.arange(cols, device=self.device)).expand_as(values).float()
        return bits_of(values.to(FP8 if case.fp8 else case.dtype))

    def first_seen_key(self, number):
        case = self.case
        left = None if case.window is None else case.window[0]
        offset = case.k_lengths[number] - case.q_lengths[number] if case.align == "bottom_right" else 0
        return 0 if left is None else max(offset - left, 0)

    def table(self):
        """The first pages are the spare ones. An entry that no key needs names one of those, or no page at all."""
        case = self.case
        counts = [math.ceil(length / case.page_size) for length in case.k_lengths]
        pages = list(range(case.spare_pages, case.spare_pages + sum(counts)))
        self.draw.shuffle(pages)
        width = max(counts, default=0) + self.draw.randint(0 if any(counts) else 1, 2)
        unused = [0, 0, -1, 2**31 - 1]
        rows = [[pages.pop() if i < count else self.draw.choice(unused) for i in range(width)] for count in counts]
        return self.indices(rows), case.spare_pages + sum(counts)

    def paged(self, sequences, table, pages):
        size = self.case.page_size
        cache = poisoned((pages * size, *sequences[0].shape[1:]), sequences[0].dtype, self.device)
        for number, rows in enumerate(sequences):
            # A server has given the pages before the window to other sequences.
            keys = torch.arange(len(rows), device=self.device)[self.first_seen_key(number) // size * size :]
            cache[table[number].long()[keys // size] * size + keys % size] = rows[keys]
        return cache.unflatten(0, (pages, size))

    def padded(self, sequences, capacity):
        cache = poisoned((len(sequences), capacity, *sequences[0].shape[1:]), sequences[0].dtype, self.device)
        for number, rows in enumerate(sequences):
            cache[number, : len(rows)] = rows
        return cache

    def keys(self):
        """Gives the arguments, and how many keys a sequence has room for."""
        case = self.case
        sides = {name: [self.rows_of(name, length) for length in case.k_lengths] for name in "kv"}
        capacity = max(case.k_lengths)
        others = {"seqlens_k": self.indices(case.k_lengths)} if case.cache else {}
        if case.cache == "paged":
            others["block_table"], pages = self.table()
            capacity = others["block_table"].shape[1] * case.page_size
            stored = {name: self.paged(rows, others["block_table"], pages) for name, rows in sides.items()}
        elif case.packed:
            others["cu_seqlens_k"] = self.indices([0, *itertools.accumulate(case.k_lengths)])
            stored = {name: torch.cat(rows) for name, rows in sides.items()}
        else:
            capacity += self.draw.randint(1, 70) if case.cache else 0
            stored = {name: self.padded(rows, capacity) for name, rows in sides.items()}
        if case.fp8 in ("one", "heads"):
            shape = (case.kv_heads,) if case.fp8 == "heads" else self.draw.choice([(), (1,)])
            others |= {name: (0.5 + self.uniform(*shape)) / 16 for name in ("k_scale", "v_scale")}
        return {name: bits.view(FP8 if case.fp8 else case.dtype) for name, bits in stored.items()} | others, capacity

    def bias(self, capacity):
        """It hides some keys, and all keys from some queries."""
        case = self.case
        extents = dict(zip("bhqk", (len(case.q_lengths), case.heads, case.q_lengths[0], capacity), strict=True))
        shape = [extent if dim in case.bias_dims else 1 for dim, extent in extents.items()]
        keeps = self.uniform(*shape) > 0.3
        if "q" in case.bias_dims:
            keeps &= self.uniform(*shape[:3], 1) > 0.1
        bias = keeps if case.bias == torch.bool else self.normal(*shape).masked_fill(~keeps, -math.inf).to(case.bias)
        return bias[0] if "b" not in case.bias_dims and self.draw.random() < 0.5 else bias

    def arguments(self):
        case = self.case
        keys, capacity = self.keys()
        arrays = self.queries() | keys
        if case.bias is not None:
            arrays["bias"] = self.bias(capacity)
        if case.alibi:
            batch = [len(case.q_lengths)] if case.alibi == "batch" else []
            arrays["alibi_slopes"] = torch.exp2(-1 - 7 * self.uniform(*batch, case.heads))
        if case.sinks:
            arrays["sinks"] = 2 + 2 * self.normal(case.heads)
        values = {name: getattr(case, name) for name in ("scale", "causal", "window", "align", "softcap")}
        if case.dropout:
            values |= {"dropout": case.dropout, "seed": self.draw.getrandbits(64)}
        return {name: placed(array, case.layout, self.draw) for name, array in arrays.items()} | values


def arguments_of(case, device, flat=False):
    return Builder(case, device, flat).arguments()


def draw_length(draw, most):
    """Favours the edges of tiles."""
    side = 2 ** draw.randint(4, most.bit_length() - 1)
    return min(draw.choice([1, side - 1, side, side + 1, draw.randint(1, most), draw.randint(1, most)]), most)


def draw_sizes(case, draw, most):
    """Draws all that should need no other kernel. No sequence is longer than `most`."""
    batch = draw.randint(1, 4 if case.packed or case.cache else 2)
    decodes = draw.random() < (0.5 if case.cache else 0.15)

    def lengths(are_ragged, length):
        return (
            tuple(0 if draw.random() < 0.2 else length() for _ in range(batch)) if are_ragged else (length(),) * batch
        )

    q_lengths = lengths(case.packed, lambda: draw.choice([1, 1, 2, 5]) if decodes else draw_length(draw, most // 2))
    k_lengths = lengths(case.packed or case.cache, lambda: draw_length(draw, most * (2 if decodes else 1)))
    if not case.cache and draw.random() < 0.3:
        k_lengths = q_lengths
    kv_heads = draw.choice([1, 2] if most < 500 else [1, 2, 3, 8])
    group = draw.choice([1, 1, 2, 3, 4, 6, 7, 8, 16, 71] if decodes or most >= 500 else [1, 1, 2, 3])
    group = min(group, 80 // kv_heads if decodes else 8)
    # The bound is the largest of another method's errors, which means little for a handful of numbers.
    kv_heads *= math.ceil(48 / (kv_heads * group * max(sum(q_lengths), 1) * (case.dv or case.d)))
    window = case.window and tuple(side if side is None else draw_length(draw, most) - 1 for side in case.window)
    return case.but(
        q_lengths=q_lengths,
        k_lengths=k_lengths,
        heads=kv_heads * group,
        kv_heads=kv_heads,
        window=window,
        page_size=draw.choice([1, 2, 3, 7, 16, 16, 24, 64, 100, 256]),
        align=draw.choice(["bottom_right", "bottom_right", "top_left"]),
        scale=draw.choice([None, None, 0.7 / math.sqrt(case.d), 2 / math.sqrt(case.d)]),
        bias_dims=draw.choice(["bhqk", "bhqk", "qk", "hqk", "bqk", "bk", "hk"]),
        seed=draw.getrandbits(31),
    )


def draw_mix(draw):
    """Draws all that may need another kernel."""

    def maybe(chance, *values):
        return draw.choice(values) if draw.random() < chance else None

    def head_size():
        return draw.choice([64, 128, 8 * draw.randint(1, 32), 8 * draw.randint(1, 32), draw.randint(1, 256)])

    dtype = draw.choice([torch.bfloat16, torch.float16])
    packed = draw.random() < 0.35
    cache = maybe(0.5, "paged") if packed else maybe(0.5, "plain", "paged", "paged")
    return Case(
        dtype=dtype,
        d=head_size(),
        dv=maybe(0.3, head_size()),
        packed=packed,
        cache=cache,
        fp8=cache and maybe(0.4, "heads", "heads", "one", "none"),
        causal=draw.random() < 0.5,
        window=maybe(0.35, (1, None), (1, 1), (None, 1)),
        softcap=maybe(0.25, 1.5, 5.0, 50.0),
        bias=None if packed else maybe(0.35, dtype, torch.float32, torch.bool),
        alibi=maybe(0.2, "heads", "batch"),
        sinks=draw.random() < 0.2,
        dropout=maybe(0.15, 0.1, 0.5) or 0.0,
        lse=draw.random() < 0.7,
        layout=draw.choice(["dense", "transposed", "sliced", *LAYOUTS]),
    )
