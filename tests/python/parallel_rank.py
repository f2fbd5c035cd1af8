"""One rank of test_parallel.py: parallel_rank.py BACKEND RANK WORLD_SIZE FILE. It fails if an answer is wrong."""

import copy
import datetime
import os
import sys

import numpy as np
import pytest

import formats
import kachel
import reference
from experts import Case
from models import tensor, torch, values
from reference import BF16, K, N, integers


def assert_exact(result, expected):
    assert result.dtype is torch.bfloat16
    np.testing.assert_array_equal(values(result), expected.astype(BF16).astype(float), strict=True)


class Rank:
    def __init__(self, device, rank, world_size):
        self.device, self.rank, self.world_size = device, rank, world_size

    def make(self, array):
        return tensor(array, self.device)

    def own(self, array):
        return np.array_split(array, self.world_size, axis=-1)[self.rank]

    def check_columns(self):
        weight, x, bias = formats.make("int4", (N + 1, K)), integers((2, 3, K)), integers(N + 1)
        expected = reference.linear(x, weight.values, bias)
        layer = kachel.nn.ColumnParallelLinear(weight.pack(self), self.make(bias))
        assert_exact(layer(self.make(x)), self.own(expected))
        layer = kachel.nn.ColumnParallelLinear(weight.pack(self), self.make(bias), gather_output=True)
        assert_exact(layer(self.make(x)), expected)

        inputs, factors = self.make(x).requires_grad_(), integers(expected.shape, seed=1)
        (layer(inputs) * self.make(factors)).sum().backward()
        # Each rank's part of this gradient is rounded to bfloat16 before the parts are summed.
        assert reference.relative_error(values(inputs.grad), reference.matmul(factors, weight.values)) < 8e-3

    def check_rows_cut_inside_a_group(self):
        """The result is exact only if the parts are summed in float32, and the bias is added once."""
        weight, x, bias = formats.make("int4", (16, 29568), zeros=True), integers((2, 29568)), integers(16)
        group = torch.distributed.new_group(list(range(self.world_size)))
        layer = kachel.nn.RowParallelLinear(weight.pack(self), self.make(bias), activation="relu", group=group)
        expected = np.maximum(reference.linear(x, weight.values, bias), 0)
        assert_exact(copy.deepcopy(layer)(self.make(self.own(x))), expected)

        inputs = self.make(self.own(x)).requires_grad_()
        layer(inputs).sum().backward()
        assert_exact(inputs.grad, self.own((expected > 0) @ weight.values))

    def check_a_gated_pair(self):
        up, down = formats.make("int4", (2 * K, K), gated=True), formats.make("int4", seed=1)
        x, bias = integers((6, K)) / BF16.type(64), integers(2 * K)
        pair = torch.nn.Sequential(
            kachel.nn.ColumnParallelLinear(up.pack(self), self.make(bias), activation="swiglu"),
            kachel.nn.RowParallelLinear(down.pack(self)),
        )
        hidden = formats.swiglu(reference.linear(x, up.values, bias)).astype(BF16)
        y = pair(self.make(x))
        assert (
            reference.relative_error(values(y), reference.linear(hidden, down.values)) < reference.ALLOWED_ERROR[BF16]
        )
        if self.world_size <= 2:  # compiling is slow, and the number of ranks does not matter to it
            assert torch.equal(torch.compile(pair, fullgraph=True, dynamic=True, backend="aot_eager")(self.make(x)), y)
        with pytest.raises(ValueError, match="would mix a gated weight's two halves"):
            kachel.nn.ColumnParallelLinear(up.pack(self), gather_output=True)

    def check_experts(self, by):
        """By columns, four ranks cut w2 inside its groups."""
        case = Case()
        case.ids[0, 0] = -1
        layer, (x, ids, weights) = kachel.nn.ParallelExperts(case.layer(self), by=by), case.inputs(self)
        assert layer.w1.shape == (
            (4 // self.world_size, 192, 64) if by == "expert" else (4, 192 // self.world_size, 64)
        )
        case.assert_close(copy.deepcopy(layer)(x, ids, weights))

        wide = [torch.tensor(each.astype(float), requires_grad=True) for each in (case.x, case.weights)]
        case.expected(*wide, *(torch.tensor(each.astype(float)) for each in (case.bias1, case.bias2))).sum().backward()
        layer(x.requires_grad_(), ids, weights.requires_grad_()).sum().backward()
        for leaf, wanted in zip((x, weights), wide, strict=True):
            assert reference.relative_error(values(leaf.grad), values(wanted.grad)) < 8e-3

    def check_experts_in_act_order(self, by):
        """Each expert has its own order, so a rank's columns hold a different part of each one's groups."""
        case, weights = Case(), []
        for stacked in (case.w1, case.w2):
            options = {"group_size": 32, "zeros": True, "act_order": True, "gated": stacked is case.w1}
            each = [formats.make("int4", stacked.values.shape[1:], seed=e, **options) for e in range(formats.EXPERTS)]
            stacked.values = np.stack([expert.values for expert in each])
            weights.append(kachel.stack([expert.pack(self) for expert in each]))
        whole = kachel.nn.Experts(*weights, self.make(case.bias1), self.make(case.bias2))
        for layer in (whole, kachel.nn.ParallelExperts(whole, by=by)):
            case.assert_close(layer(*case.inputs(self)))

    def check_functions_of_the_model(self):
        case = Case()
        whole, inputs = case.layer(self), case.inputs(self)
        whole.norm = lambda rows, ids: rows * (1 + ids[:, None])
        torch.testing.assert_close(kachel.nn.ParallelExperts(whole)(*inputs), whole(*inputs))
        with pytest.raises(ValueError, match="have a norm"):
            kachel.nn.ParallelExperts(whole, by="columns")
        whole.norm, whole.activation = None, lambda sums: sums.chunk(2, -1)[0].softmax(-1)
        with pytest.raises(ValueError, match="does not treat all columns alike"):
            kachel.nn.ParallelExperts(whole, by="columns")


def main(backend, rank, world_size, file):
    device = f"cuda:{rank}" if backend == "nccl" else "cpu"
    if backend == "nccl":
        torch.cuda.set_device(device)
    timeout = datetime.timedelta(minutes=5)
    torch.distributed.init_process_group(backend, f"file://{file}", timeout, world_size, rank)
    checks = Rank(device, rank, world_size)
    checks.check_columns()
    checks.check_rows_cut_inside_a_group()
    checks.check_a_gated_pair()
    checks.check_experts("expert")
    checks.check_experts("columns")
    if os.environ.get("KACHEL_TEST_ALL"):
        checks.check_experts_in_act_order("expert")
        checks.check_experts_in_act_order("columns")
    checks.check_functions_of_the_model()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
