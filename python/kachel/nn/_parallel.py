"""Linear layers and experts whose weights are cut over the ranks of a torch.distributed group."""

import dataclasses
from typing import Any

import torch
from torch import distributed

from .._shard import row_shares, share_of
from .._weight import PackedWeight
from ._experts import Experts
from ._gates import acts_by_column
from ._linear import Linear, check_layer
from ._operators import ACTIVATIONS, GATES, multiply, narrowed
from ._unfused import needs_gradient


@dataclasses.dataclass(frozen=True)
class _Ranks:
    """A process group, which a copy of a layer shares."""

    group: Any
    rank: int
    size: int

    @classmethod
    def of(cls, group: Any) -> "_Ranks":
        if not (distributed.is_available() and distributed.is_initialized()):
            raise RuntimeError("there is no process group: call torch.distributed.init_process_group first")
        if distributed.get_rank(group) < 0:
            raise ValueError("group does not include this process: build the layer only on the group's ranks")
        return cls(group, distributed.get_rank(group), distributed.get_world_size(group))

    def __deepcopy__(self, memo: object) -> "_Ranks":
        return self

    def sum_in_place(self, tensor: Any) -> Any:
        distributed.all_reduce(tensor, group=self.group)
        return tensor

    def gather(self, columns: Any, total: int) -> Any:
        """All ranks' columns side by side. A collective moves equal sizes, so the narrower shares are padded."""
        widths = [len(share_of(total, rank, self.size)) for rank in range(self.size)]
        padded = torch.nn.functional.pad(columns, (0, widths[0] - widths[self.rank]))
        parts = [torch.empty_like(padded) for _ in widths]
        distributed.all_gather(parts, padded, group=self.group)
        return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], dim=-1)


# The gradients below take it that all ranks compute the same loss from whatever they all hold.


class _Spread(torch.autograd.Function):
    """An input that every rank has, and uses for its own columns."""

    @staticmethod
    def forward(ctx: Any, x: Any, ranks: _Ranks) -> Any:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        return ctx.ranks.sum_in_place(gradient.clone(memory_format=torch.contiguous_format)), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Any, ranks: _Ranks) -> Any:
        return ranks.sum_in_place(part.clone())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        return gradient, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, columns: Any, ranks: _Ranks, total: int) -> Any:
        ctx.share = share_of(total, ranks.rank, ranks.size)
        return ranks.gather(columns, total)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None, None]:
        return gradient[..., ctx.share.start : ctx.share.stop], None, None


class ColumnParallelLinear(Linear):
    """Each rank takes all of x, and computes its share of the output's columns.

    Args:
        weight: the whole [N, K] weight, on this rank's device. Only this rank's shard is kept.
        bias: the whole [N].
        activation: as in `kachel.linear`.
        gather_output: whether every rank gets all columns. If not, the result suits a `RowParallelLinear`.
        group: a process group. The default is the whole world.
    """

    def __init__(
        self,
        weight: PackedWeight,
        bias: Any = None,
        *,
        activation: str | None = None,
        gather_output: bool = False,
        group: Any = None,
    ) -> None:
        check_layer(weight, bias, activation)
        ranks, n = _Ranks.of(group), weight.shape[0]
        if weight.gated and gather_output and activation not in GATES:
            raise ValueError("gather_output would mix a gated weight's two halves: use activation='swiglu' with it")
        if bias is not None:
            bias = _share_of_bias(bias, -1, row_shares(n, weight.gated, ranks.rank, ranks.size))
        super().__init__(weight.shard(0, ranks.rank, ranks.size), bias, activation=activation)
        self.gather_output = gather_output
        self._ranks = ranks
        self._all_columns = n // 2 if activation in GATES else n

    def forward(self, x: Any) -> Any:
        if x.requires_grad and torch.is_grad_enabled():
            x = _Spread.apply(x, self._ranks)
        columns = super().forward(x)
        if not self.gather_output:
            return columns
        if columns.requires_grad:
            return _Gather.apply(columns, self._ranks, self._all_columns)
        return self._ranks.gather(columns, self._all_columns)


class RowParallelLinear(Linear):
    """Each rank takes its share of x's columns, and all get the whole output. The ranks' parts are summed in float32.

    Args:
        weight: the whole [N, K] weight, on this rank's device. Only this rank's shard is kept.
        bias: [N], which is added once, after the sum.
        activation: as in `kachel.linear`, and applied after the sum.
        group: a process group. The default is the whole world.
    """

    def __init__(
        self, weight: PackedWeight, bias: Any = None, *, activation: str | None = None, group: Any = None
    ) -> None:
        check_layer(weight, bias, activation)
        ranks = _Ranks.of(group)
        super().__init__(weight.shard(1, ranks.rank, ranks.size), bias, activation=activation)
        self._ranks = ranks

    def forward(self, x: Any) -> Any:
        x, out_dtype = narrowed(x, self._store.x_dtype)
        part = multiply(x, self._store.memory, self._store.form, None, None, torch.float32)
        sums = _Sum.apply(part, self._ranks) if part.requires_grad else self._ranks.sum_in_place(part)
        return ACTIVATIONS[self.activation](sums if self.bias is None else sums + self.bias).to(out_dtype)


class ParallelExperts(Experts):
    """Each rank takes all of x and of the routing, and all get the whole output. Their parts are summed in float32.

    Args:
        experts: the whole layer, on this rank's device. Only this rank's shard is kept.
        by: "expert" gives each rank some of the experts. "columns" gives it some of the columns between the two
            products, of every expert.
        group: a process group. The default is the whole world.
    """

    def __init__(self, experts: Experts, *, by: str = "expert", group: Any = None) -> None:
        if not isinstance(experts, Experts) or isinstance(experts, ParallelExperts):
            raise TypeError(f"experts is of type {type(experts).__name__}: pass a whole kachel.nn.Experts")
        if by not in ("expert", "columns"):
            raise ValueError(f"by is {by!r}: use 'expert' or 'columns'")
        ranks = _Ranks.of(group)
        parts = (_by_expert if by == "expert" else _by_columns)(experts, ranks)
        super().__init__(*parts, activation=experts.activation, norm=experts.norm, activations=experts.activations)
        self.by, self._ranks, self._layout = by, ranks, experts._layout
        self._first_expert = share_of(experts.num_experts, ranks.rank, ranks.size).start if by == "expert" else 0
        self._modules.update({name: each for name, each in experts._modules.items() if name not in self._modules})
        self.train(experts.training)

    def forward(self, x: Any, ids: Any, weights: Any) -> Any:
        x, weights = (_Spread.apply(each, self._ranks) if needs_gradient(each) else each for each in (x, weights))
        x, out_dtype = narrowed(x, self._store1.x_dtype)
        part = self._compute(
            x, ids - self._first_expert if self._first_expert else ids, weights, out_dtype, torch.float32
        )
        sums = _Sum.apply(part, self._ranks) if part.requires_grad else self._ranks.sum_in_place(part)
        return sums.to(out_dtype)


def _by_expert(whole: Experts, ranks: _Ranks) -> tuple[Any, ...]:
    if ranks.size > whole.num_experts:
        raise ValueError(f"there are {whole.num_experts} experts for {ranks.size} ranks: use by='columns'")
    share = share_of(whole.num_experts, ranks.rank, ranks.size)
    weights = (each.shard(0, ranks.rank, ranks.size) for each in (whole.w1, whole.w2))
    return *weights, *(
        None if each is None else _share_of_bias(each, 0, [share]) for each in (whole.bias1, whole.bias2)
    )


def _by_columns(whole: Experts, ranks: _Ranks) -> tuple[Any, ...]:
    if whole.norm is not None:
        raise ValueError("these experts have a norm, which needs their whole result: use by='expert'")
    if not acts_by_column(whole.activation, whole.w1.shape[1], whole.w1.gated):
        raise ValueError(f"{whole.activation!r} does not treat all columns alike and apart: use by='expert'")
    shares = row_shares(whole.w1.shape[1], whole.w1.gated, ranks.rank, ranks.size)
    bias1 = None if whole.bias1 is None else _share_of_bias(whole.bias1, -1, shares)
    weights = whole.w1.shard(1, ranks.rank, ranks.size), whole.w2.shard(2, ranks.rank, ranks.size)
    return *weights, bias1, whole.bias2 if ranks.rank == 0 else None


def _share_of_bias(bias: Any, dim: int, shares: list[range]) -> Any:
    own = torch.cat([bias.detach().narrow(dim, share.start, len(share)) for share in shares], dim)
    return torch.nn.Parameter(own, bias.requires_grad)
