"""kachel.kernel: the manual's example, what a call is checked against, and what an author's mistakes look like."""

import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import kachel
from compiling import compiled, torch
from gpu import NEEDS_A_GPU, capture

ROOT = Path(__file__).parents[2]
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/python-kernels.md").read_text(), re.DOTALL)[1]
TRANSPOSE = EXAMPLE.split('"""')[1].removeprefix("\\\n")
ON_GPU = pytest.param("cuda", marks=NEEDS_A_GPU)
DEVICES = ["cpu", ON_GPU]
ALL = os.environ.get("KACHEL_TEST_ALL") == "1"

AFFINE = """\
#include "kachel/tile/arguments.hpp"
#include "kachel/tile/arithmetic.hpp"
namespace mine {
using namespace kachel;
struct Other { struct Arguments { int unused; }; };
template <int Run>
struct Affine {
  struct Arguments {  // y = x * factor + bias + numbers; z, w
    bool adds;
    InArray<Type::fp32, 3, Access{.vector_bytes = Run * 4, .buffered = true}> x;
    alignas(32) float factor = 1 << 2;
    InArray<Type::fp32, 1> bias;
    OutArray<Type::fp32, 3> y;
    int small, /* and, */ negative{};
    long large;
    u32 high;
  };
  static constexpr int kThreads = 64, kBlocksPerSm = 1;
  static KACHEL_DEVICE void run(const Arguments& a) {
    constexpr Distribution kRow = Distribution{}.repeat(Axis::col, Run).spread(Axis::col, kThreads);
    const float number = a.adds && kAdds ? a.small + a.negative + (a.large >> 40) + (a.high >> 31) + kHalf : 0;
    for (int row = block_index(); row < a.x.extent(0) * a.x.rows(); row += block_count()) {
      Tile<Type::fp32, kRow> x, bias;
      load_tile(x, make_window<kRow>(a.x.view(row / a.x.rows()), {row % a.x.rows(), 0}));
      load_tile(bias, make_window<kRow>(a.bias.view()));
      map_tile(x, [&](float value, float added) { return value * a.factor + added + number; }, x, bias);
      store_tile(make_window<kRow>(a.y.view(row / a.x.rows()), {row % a.x.rows(), 0}), x);
    }
  }
};
using Chosen = Affine<kRun>;
}
"""
NUMBERS = {"small": 3, "negative": -7, "large": 5 << 40, "high": 2**31}


def transposer(source=TRANSPOSE):
    return kachel.kernel(source, "Transpose", kType="fp32")


def affine():
    return kachel.kernel(AFFINE, "mine::Chosen", kRun=4, kAdds=True, kHalf=0.5)


def whole_numbers(*shape, device="cpu"):
    return torch.randint(-9, 10, shape, device=device).float()


def line_of(source, text):
    return source[: source.index(text)].count("\n") + 1


def test_the_manuals_example_runs_and_has_twenty_lines():
    exec(EXAMPLE, {})
    assert TRANSPOSE.count("\n") <= 20


@pytest.mark.parametrize("target", ["sim:gfx942", *["sim:sm80", "sim:gfx950", "sim:gfx1201"] * ALL])
def test_it_runs_on_other_targets_with_numpy_and_any_strides(target, monkeypatch):
    monkeypatch.setenv("KACHEL_TARGET", target)
    x = np.arange(80 * 33, dtype=np.float32).reshape(80, 33)[::-2]
    y = np.full((40, 34), np.nan, np.float32)
    pickle.loads(pickle.dumps(transposer()))(x, y[:, 1:].T, blocks=4)
    assert np.array_equal(y[:, 1:], x)
    assert np.isnan(y[:, 0]).all()


def test_without_its_barrier_it_raises_a_finding_with_the_authors_lines(tmp_path, monkeypatch):
    monkeypatch.delenv("KACHEL_CHECK")
    source = TRANSPOSE.replace("sync_threads(kThreads);", "")
    path = tmp_path / 'odd "name";\n#error.hpp'
    path.write_text(source)
    for given, shown in ((source, "<source>"), (path, str(path))):
        with pytest.raises(kachel.Finding) as finding:
            transposer(given)(torch.ones(32, 32), torch.empty(32, 32), blocks=1)
        assert f"at {shown}:{line_of(source, 'load_tile_transpose')}" in str(finding.value)
        assert "| load_tile_transpose(tile" in str(finding.value)


@pytest.mark.parametrize("device", DEVICES)
def test_every_kind_of_argument_arrives(device):
    x, bias = whole_numbers(3, 50, 24, device=device)[:, :, 4:], whole_numbers(40, device=device)[::2]
    y = torch.empty(20, 50, 3, device=device).permute(2, 1, 0)
    assert affine().arguments == ("adds", "x", "factor", "bias", "y", *NUMBERS)
    affine()(True, x, 2, y=y, bias=bias, **NUMBERS, blocks=2**30, persistent=True)
    assert torch.equal(y, 2 * x + bias + 2.5)
    affine()(False, x[:, :1], 2.0, bias, y[:, :1], *NUMBERS.values(), blocks=1)
    assert torch.equal(y[:, :1], 2 * x[:, :1] + bias)
    affine()(False, x[:0], 2.0, bias, y[:0], *NUMBERS.values(), blocks=0)


SHARED = torch.zeros(2, 3, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(2, 3, 8).half()}, ValueError, "x has type fp16. Convert it to fp32"),
        ({"bias": torch.zeros(1, 8)}, ValueError, r"bias has shape \(1, 8\), but it must have 1 dimension"),
        ({"x": torch.zeros(2, 3, 16)[..., ::2]}, ValueError, "x has .* a stride of 1 in dimension 2"),
        ({"x": torch.zeros(2, 3, 12)[..., 1:9]}, ValueError, "x has .* multiples of 16 bytes"),
        ({"x": torch.zeros(2, 3, 8)[..., :6]}, ValueError, "x has .* a multiple of 4 elements"),
        ({"x": SHARED, "y": SHARED}, ValueError, "y .* overlaps x"),
        ({"y": torch.zeros(8).expand(2, 3, 8)}, ValueError, "y .* its elements overlap"),
        ({"x": torch.zeros(2, 3, 8, requires_grad=True)}, ValueError, "x requires grad"),
        ({"bias": np.zeros(8, np.float32)}, ValueError, "bias is an array of NumPy"),
        ({"bias": 1.0}, TypeError, "bias is of type float"),
        ({"small": 2**31}, ValueError, "small is 2147483648"),
        ({"small": 1.5}, ValueError, "small is 1.5"),
        ({"high": -1}, ValueError, "high is -1"),
        ({"factor": "2"}, ValueError, "factor is '2'"),
        ({"extra": 1}, TypeError, r"takes \(adds, x, factor"),
        ({"blocks": -1}, ValueError, "blocks is -1"),
        ({"cluster": 2}, ValueError, "multiple of cluster"),
        ({"cluster": 2**32 + 1}, ValueError, "cluster is 4294967297"),
        ({"shared_bytes": 2**20}, ValueError, "shared_bytes is 1048576"),
    ],
)
def test_a_bad_call_names_the_member_and_writes_nothing(change, error, message):
    good = {"adds": True, "x": torch.ones(2, 3, 8), "factor": 1, "bias": torch.ones(8), "y": torch.zeros(2, 3, 8)}
    call = good | NUMBERS | {"blocks": 1} | change
    with pytest.raises(error, match=message):
        affine()(**call)
    assert not call["y"].any()


def test_an_index_outside_an_array_is_a_finding():
    with pytest.raises(kachel.Finding, match=rf"(?s)outside its dimension.*<source>:{line_of(AFFINE, 'store_tile')}"):
        affine()(True, torch.ones(2, 3, 8), 1, torch.ones(8), torch.zeros(1, 3, 8), **NUMBERS, blocks=1)


@pytest.mark.parametrize(
    ("source", "name", "constants", "message"),
    [
        (TRANSPOSE, "Transpose; int x", {}, "name is 'Transpose; int x'"),
        ("transpose.hpp", "Transpose", {}, "pathlib.Path"),
        (TRANSPOSE, "Transpose", {"kType": "Type::fp32; int x"}, "kType is 'Type::fp32; int x'"),
        (TRANSPOSE, "Transpose", {"kType = 1; int x": 1}, "no use for the constant"),
        (TRANSPOSE, "Transpose", {"kTipe": 1}, "no use for the constant 'kTipe'"),
        (TRANSPOSE, "Transpose", {"kType": float("nan")}, "kType is nan"),
        (TRANSPOSE, "Transpose", {"kType": 2**64}, "64 bits"),
        ('#include "mine.hpp"\n' + TRANSPOSE, "Transpose", {}, 'includes "mine.hpp"'),
        ("struct Transpose {};", "Transpose", {}, "declares no Arguments"),
    ],
    ids=range(9),
)
def test_only_the_source_is_code(source, name, constants, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        kachel.kernel(source, name, **constants)


@pytest.mark.parametrize(
    ("members", "message"),
    [("StridedArray x; OutArray<Type::fp32> y;", "argument x .* InArray"), ("InArray<Type::fp32> x, y;", "OutArray")],
)
def test_arguments_must_say_what_they_are(members, message):
    source = f"""#include "kachel/tile/arguments.hpp"
        using namespace kachel;
        struct Given {{ {members} }};
        struct Idle {{
          using Arguments = Given;
          static constexpr int kThreads = 32, kBlocksPerSm = 1;
          static KACHEL_DEVICE void run(const Arguments&) {{}}
        }};"""
    with pytest.raises(ValueError, match=message):
        kachel.kernel(source, "Idle")(torch.ones(1, 1), torch.ones(1, 1), blocks=1)


def resources(kernel, gpu):
    try:
        return kernel.resources(gpu)
    except kachel.CompileError:
        raise
    except RuntimeError as missing:
        pytest.skip(str(missing))


@pytest.mark.parametrize("compiler", ["simulator", "sm_90a", "gfx942"])
@pytest.mark.parametrize(
    ("right", "wrong", "blamed", "cause"),
    [
        ("sync_threads", "sync_thread", "sync_thread", "sync_thread"),
        ("Tile<kType,", "Tile<Type::fp16,", "load_tile(", "load_tile needs a tile of the view's type"),
        ("{32, 32}, 1,", "{32, 32}, 5,", "coalesced", "coalesced needs"),
    ],
)
def test_a_compile_errors_first_line_has_the_authors_line_and_the_cause(compiler, right, wrong, blamed, cause):
    source = TRANSPOSE.replace(right, wrong)
    kernel, x = transposer(source), torch.ones(1, 1)
    with pytest.raises(kachel.CompileError) as error:
        kernel(x, x, blocks=1) if compiler == "simulator" else resources(kernel, compiler)
    first = str(error.value).split("\n")[0]
    assert first.startswith(f"<source>:{line_of(source, blamed)}: "), error.value
    assert cause in first, error.value


TWO_ORDERS = """#include "kachel/tile/arguments.hpp"
using namespace kachel;
struct Idle {
  static constexpr int kThreads = 32, kBlocksPerSm = 1;
  static KACHEL_DEVICE void run(const auto&) {}
};
namespace fwd { struct K : Idle { struct Arguments { InArray<Type::fp32> x; OutArray<Type::fp32> y; }; }; }
namespace bwd { struct K : Idle { struct Arguments { InArray<Type::fp32> y; OutArray<Type::fp32> x; }; }; }
template <int N> struct Fwd : Idle { struct Arguments { InArray<Type::fp32> x; OutArray<Type::fp32> y; }; };
template <int N> struct Bwd : Idle { struct Arguments { InArray<Type::fp32> y; OutArray<Type::fp32> x; }; };
"""


@pytest.mark.parametrize(
    ("more", "name", "members"),
    [
        ("", "fwd::K", "xy"),
        ("", "bwd::K", "yx"),
        ("using Chosen = Fwd<4>;", "Chosen", "xy"),
        ("using First = Fwd<int{1} << 2>; typedef First Chosen;", "Chosen", "xy"),
        ("struct Empty {}; struct Chosen final : Empty, public Fwd<int{4}> {};", "Chosen", "xy"),
        ("struct Chosen : Idle { using Arguments = typename Fwd<4>::Arguments; };", "Chosen", "xy"),
        ("namespace fwd { using Chosen = K; }", "fwd::Chosen", "xy"),
        ("namespace a::b { namespace f = ::fwd; using f::K; }", "a::b::K", "xy"),
        ("using namespace fwd; namespace { using Chosen = K; }", "Chosen", "xy"),
        ("template <class Base> struct Any : Base {}; using Chosen = Any<Bwd<4>>;", "Chosen", "yx"),
    ],
)
def test_the_members_are_those_of_the_named_class(more, name, members):
    assert kachel.kernel(TWO_ORDERS + more, name).arguments == tuple(members)


def test_members_in_another_structs_order_are_a_compile_error():
    source = TWO_ORDERS + "template <class Base> struct Any : Base {}; using Chosen = Any<Fwd<4>>;"
    with pytest.raises(kachel.CompileError, match=r"^.*\(y, x\) were read from another struct"):
        kachel.kernel(source, "Chosen")(torch.ones(1, 1), torch.ones(1, 1), blocks=1)


def test_a_member_that_the_text_hides_is_a_compile_error():
    source = "#define HIDDEN float factor;\n" + TRANSPOSE.replace("Arguments {", "Arguments { HIDDEN")
    with pytest.raises(kachel.CompileError, match=r"^.*no macro"):
        transposer(source)(torch.ones(1, 1), torch.ones(1, 1), blocks=1)


@pytest.mark.parametrize(("gpu", "cause"), [("sm_80", "sm_80"), ("gfx942", "this GPU has no instruction")])
def test_hoppers_instructions_are_a_compile_error_elsewhere(gpu, cause):
    with pytest.raises(kachel.CompileError, match=f"^.*({cause}|sm_90)"):
        resources(step("HopperGemm"), gpu)


@pytest.mark.parametrize("device", DEVICES)
def test_one_graph_of_torch_compile_serves_all_sizes(device):
    transpose, add = transposer(), affine()

    def function(x, bias, kept):
        y = x.new_empty(x.shape[1], x.shape[0])
        transpose(x + 1, y, blocks=((x.shape[0] + 31) // 32) * ((x.shape[1] + 31) // 32))
        before = kept * 1
        add(True, y[None], 2.0, bias, kept[None], x.shape[0], negative=0, large=0, high=0, blocks=3)
        return kept - before

    graph = compiled(function, "inductor" if device == "cuda" or ALL else "aot_eager")
    for stance, (rows, cols) in (("default", (40, 7)), ("fail_on_recompile", (12, 70))):
        x, bias, kept = (whole_numbers(*shape, device=device) for shape in ((rows, cols), (rows,), (cols, rows)))
        expected, before = 2 * (x + 1).T + bias + rows + 0.5, kept.clone()
        with torch.compiler.set_stance(stance):
            assert torch.equal(graph(x, bias, kept), expected - before)
        assert torch.equal(kept, expected)


def test_warm_up_runs_nothing_and_a_call_tells_autograd_of_its_write():
    x, y = torch.ones(4, 4), torch.zeros(4, 4)
    assert kachel.warm_up(transposer(), x, y, blocks=1) == 1
    assert not y.any()
    saved = (torch.ones(4, 4, requires_grad=True) * y).sum()
    transposer()(x, y, blocks=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


@pytest.mark.parametrize("device", [ON_GPU])
def test_a_cuda_graph_captures_even_the_first_call(device):
    transpose = kachel.kernel(TRANSPOSE, "Transpose", kType=torch.bfloat16)
    x = torch.zeros(100, 64, device=device, dtype=torch.bfloat16)
    y = x.new_empty(64, 100)
    graph, _ = capture(lambda: transpose(x, y, blocks=8))
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(y, x.T)


STEPS = {"HopperGemm": ("6_hopper_gemm.hpp", 100), "CausalAttention": ("7_attention.hpp", 120)}


def step(name):
    return kachel.kernel(ROOT / "examples" / STEPS[name][0], name)


@pytest.mark.parametrize("name", STEPS)
def test_the_tutorials_last_steps_are_short_public_and_without_spills(name):
    text = (ROOT / "examples" / STEPS[name][0]).read_text()
    assert text.count("\n") < STEPS[name][1]
    assert "detail" not in text
    assert resources(step(name), "sm_90a")[1:] == (0, 0, [])


@pytest.mark.parametrize("device", DEVICES)
def test_the_call_makes_the_tensor_maps(device):
    a, b = whole_numbers(130, 72, device=device).bfloat16(), whole_numbers(264, 80, device=device).bfloat16()[:, :72]
    c = a.new_zeros(130, 272)
    step("HopperGemm")(a, b, c[:, :264], blocks=2)
    assert torch.equal(c[:, :264], (a.float() @ b.float().T).bfloat16())
    assert not c[:, 264:].any()
    for arguments, message in (
        ((a, b[:260], c[:, :260]), "c has .* a multiple of 8 elements"),
        ((a[:, 1:], b[:, 1:], c[:, :264]), "a has .* multiples of 16 bytes"),
        ((a, b.T.contiguous().T, c[:, :264]), "b has .* a stride of 1"),
        ((a[:, :0], b[:, :0], c[:, :264]), "a has .* an element for TMA"),
    ):
        with pytest.raises(ValueError, match=message):
            step("HopperGemm")(*arguments, blocks=2)


@pytest.mark.parametrize("device", [*["cpu"] * ALL, ON_GPU])
@pytest.mark.parametrize(("tokens", "spread"), [(1, 1), (129, 1), (400, 1), (400, 30)])
def test_the_tutorials_attention_agrees_with_pytorch(device, tokens, spread):
    q, k, v = torch.randn(3, tokens, 3, 128, device=device).bfloat16().transpose(1, 2)
    q, out = q * spread, torch.full_like(v, torch.nan)
    step("CausalAttention")(q, k, v, out, np.log2(np.e) / 128**0.5, blocks=2)
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    torch.testing.assert_close(out.double(), expected, rtol=2**-7, atol=2**-6)


def test_a_read_only_array_is_refused_by_its_name():
    x = np.zeros((4, 4), np.float32)
    x.flags.writeable = False
    with pytest.raises(ValueError, match=r"^y is read-only, and the call writes to it: pass a writable array$"):
        transposer()(x, x, blocks=1)
