"""The public calls under torch.compile. test_contract.py has what holds for each operator."""

import subprocess
import sys

import numpy as np
import pytest

import kachel
from compiling import assert_same, compiled, torch

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


@pytest.fixture
def normal(torch_library):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(torch_library.device, BF16)


def test_one_graph_of_the_public_calls_serves_every_size(normal):
    w, w8 = kachel.pack(normal(48, 256), "int4"), kachel.pack(normal(48, 256), "fp8")
    gain, b = normal(256), normal(256, 24)

    def layer(x, k, eps):
        q, total = kachel.add_rms_norm_quantize(x, x, gain, "fp8", 128, eps=eps)
        y = kachel.linear(kachel.rms_norm(total, gain), w, config={"stages": 2, "unstable.overlap": False})
        scores = kachel.matmul(x, b, alpha=0.5, out_dtype=np.float32)
        return q, y, kachel.linear(q, w8), kachel.topk_softmax(scores, k), kachel.transpose(y), kachel.reduce(y, "max")

    graphs = []
    function = compiled(layer, lambda graph, _: graphs.append(graph) or graph)
    for shape in [(2, 3), (4, 5), (3, 7)]:
        x = normal(*shape, 256)
        assert_same(function(x, 4, 1e-5), layer(x, 4, 1e-5))
    assert len(graphs) == 1
    assert_same(function(x, 3, 0.5), layer(x, 3, 0.5))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_calls_that_differ_only_in_their_results_type(normal, backend):
    def both(x):
        return kachel.softmax(x), kachel.softmax(x, out_dtype="fp32"), kachel.softmax(x, out_dtype=torch.float16)

    x = normal(4, 32)
    assert_same(compiled(both, backend)(x), both(x))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_out_is_read_and_left_alone_where_it_should_be(normal, backend):
    w, a, b = kachel.pack(normal(2, 48, 64), "bf16"), normal(6, 64), normal(64, 48)
    offsets = torch.tensor([1, 4], dtype=torch.int32, device=a.device)

    def write(buffer):
        kachel.grouped_linear(a, w, offsets, out=buffer[:6])
        return kachel.matmul(a, b, beta=2, out=buffer[6:])

    buffer = normal(12, 48)
    expected = buffer.clone()
    assert_same(compiled(write, backend)(buffer), write(expected))
    assert_same(buffer, expected)


def test_weights_of_one_form_share_a_graph(normal):
    graphs = []
    function = compiled(lambda x, w: kachel.linear(x, w), lambda graph, _: graphs.append(graph) or graph)
    x = normal(6, 256)
    for _ in range(3):
        w = kachel.pack(normal(48, 256), "int4")
        assert_same(function(x, w), kachel.linear(x, w))
    assert len(graphs) == 1


def test_what_is_no_operator_runs_outside_the_graph(normal):
    def round_trip(weight):
        return kachel.pack(weight, "bf16").unpack() + kachel.pack(weight.half(), "fp16").unpack()

    weight = normal(16, 64)
    assert_same(torch.compile(round_trip, backend="aot_eager")(weight), round_trip(weight))


def test_bad_calls_are_refused_by_name(normal):
    x = normal(4, 32)
    with pytest.raises(Exception, match=r"weight has shape \(31,\)"):
        compiled(lambda x, weight: kachel.rms_norm(x, weight))(x, normal(31))
    with pytest.raises(ValueError, match="x requires grad"):
        torch.compile(kachel.softmax, backend="aot_eager")(x.requires_grad_())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_records_the_call(normal):
    traced, x = torch.jit.trace(lambda x: kachel.softmax(x), normal(4, 32)), normal(4, 32)
    assert_same(traced(x), kachel.softmax(x))


def test_the_first_call_may_be_a_compiled_one_with_a_weight_that_is_older_than_pytorch():
    code = """
import kachel, numpy
w = kachel.pack(numpy.ones((48, 256), numpy.float16), "fp16")
import torch
function = torch.compile(lambda x: kachel.linear(x, w), fullgraph=True, dynamic=True, backend="eager")
assert function(torch.ones(5, 256, dtype=torch.float16)).eq(256).all()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_tracing_a_call_reads_no_table_of_modules():
    """Dynamo would walk all of sys.modules, and fail if one of its own imports came in between."""
    exported = torch._dynamo.export(lambda x: kachel.softmax(x), aten_graph=False)(torch.ones(2, 8))
    names = [guard.name for guard in exported.guards]
    assert any("kachel" in name for name in names)
    assert [name for name in names if "modules" in name] == []
