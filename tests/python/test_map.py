"""permute and elementwise, which share their kernels. The contract suite has what holds for all operators."""

import os

import numpy as np
import pytest

import kachel

torch = pytest.importorskip("torch")

EVERYTHING = os.environ.get("KACHEL_TEST_ALL") == "1"
SEED = int(os.environ.get("KACHEL_TEST_SEED", "0"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


def random_bits(shape, dtype, device):
    """Every bit pattern occurs, so that a copy which went through a float would lose a NaN's payload."""
    return torch.randint(0, 256, (*shape, dtype.itemsize), dtype=torch.uint8, device=device).view(dtype)[..., 0]


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(*(each.contiguous().flatten().view(torch.uint8) for each in (a, b)))


@pytest.mark.parametrize(
    ("shape", "dims", "dtype"),
    [
        ((3, 5, 7, 16), (0, 2, 1, 3), torch.bfloat16),  # short runs that stay together
        ((2, 9, 2, 72), (2, 1, 0, 3), torch.bfloat16),  # long ones
        ((8, 3, 5, 16), (3, 2, 1, 0), torch.float16),
        ((2, 700, 3), (0, 2, 1), torch.bfloat16),  # few channels, either way
        ((2, 3, 704), (0, -1, 1), torch.float32),
        ((90, 3, 5), (0, 2, 1), torch.uint8),
        ((2, 130, 12, 11), (0, 2, 3, 1), torch.bfloat16),  # a batch of large, ragged transposes
        ((5, 7, 23, 9, 33), (1, 3, 0, 2, 4), torch.int8),  # several bricks, of which the last ones are shorter
        ((3, 131, 5, 151), (3, 2, 0, 1), torch.float16),
        ((4099,), (0,), torch.bfloat16),
        ((2,) * 12, (1, 3, 5, 7, 9, 11, 0, 2, 4, 6, 8, 10)[::-1], torch.int32),
        ((), (), torch.float32),
    ],
)
def test_permute_keeps_every_bit(device, shape, dims, dtype):
    x = random_bits(shape, dtype, device)
    result = kachel.permute(x, dims)
    assert result.is_contiguous()
    assert same_bits(result, x.permute(dims))


def test_permute_takes_random_slices_and_writes_only_its_own(device):
    draw = np.random.default_rng(SEED)
    for _ in range(40 if EVERYTHING or device == "cuda" else 3):
        shape = [int(draw.choice([1, 2, 3, 8, 17, 24])) for _ in range(draw.integers(2, 5))]
        shape[draw.integers(len(shape))] = int(draw.choice([5, 64, 131]))
        dims = draw.permutation(len(shape)).tolist()
        dtype = [torch.uint8, torch.bfloat16, torch.float32][draw.integers(3)]

        def inside(sides, dtype=dtype):
            margins = draw.choice([0, 0, 1, 8], len(sides))
            whole = random_bits([int(side) for side in sides + margins], dtype, device)
            return whole, tuple(slice(int(margin), None) for margin in margins)

        (x, of_x), (out, of_out) = inside(shape), inside([shape[dim] for dim in dims])
        expected = out.clone()
        expected[of_out] = x[of_x].permute(dims)
        kachel.permute(x[of_x], dims, out=out[of_out])
        assert same_bits(out, expected), (shape, dims, of_x, of_out)


@pytest.mark.parametrize("dims", [(0, 1), (0, 1, 1), (0, 1, 3), (0, 1, -4), (0, 1, 2, 3)])
def test_permute_refuses_dims_that_are_no_permutation(dims):
    with pytest.raises(ValueError, match=r"dims is \(0, 1.*x has 3 dimensions"):
        kachel.permute(torch.zeros(2, 3, 4), dims)


def test_elementwise_broadcasts_arrays_of_any_layout_and_type(device):
    def integers(*shape, dtype):
        return torch.randint(-8, 9, shape, device=device).to(dtype)

    a, b = integers(3, 72, 40, dtype=torch.bfloat16), integers(40, 72, dtype=torch.float16).T
    rows, scalar = integers(72, 1, dtype=torch.int8), integers(dtype=torch.float8_e4m3fn)
    result = kachel.elementwise("a > 0 ? a * b + rows : b - k // a comment", a=a, b=b, rows=rows, k=scalar)
    assert result.dtype == torch.float32
    assert torch.equal(result, torch.where(a > 0, a.float() * b + rows, b.float() - scalar.float()))


def test_elementwise_works_in_place_on_a_length_that_is_no_whole_vector(device):
    a, b = (torch.randn(4101, device=device).bfloat16() for _ in range(2))
    expected = a + b
    assert kachel.elementwise("a + b", a=a, b=b, out=a) is a
    assert torch.equal(a, expected)


@pytest.mark.parametrize("side", [3, 31])
def test_elementwise_adds_a_bias_to_channels_that_are_no_whole_vectors(device, side):
    x, bias = (torch.randn(shape, device=device).bfloat16() for shape in [(3, 7, side, side), (7, 1, 1)])
    expected = x + bias
    assert torch.equal(kachel.elementwise("x + bias", x=x, bias=bias, out=x), expected)


def test_elementwise_gathers_arrays_that_lie_oddly_and_differently(device):
    a, b, c = (
        torch.randint(-40, 40, shape, dtype=torch.int8, device=device) for shape in [(151, 140), (131, 151), (151, 2)]
    )
    a, b, c = a[:, 3:134], b.T, c[:, :1]
    assert torch.equal(kachel.elementwise("a + b + c", a=a, b=b, c=c), a + b + c)
    assert torch.equal(kachel.elementwise("b * k", b=b, k=0.5, out_dtype="fp32"), b * 0.5)


def test_numbers_change_without_a_new_kernel_and_do_not_widen_the_result(device):
    a = torch.arange(-8, 8, device=device).bfloat16()

    def scaled(a, k, low):
        return kachel.elementwise("a < 0 ? low : a * k", k=k, a=a, low=low)

    for k, low in [(0.5, -torch.inf), (3, True), (np.float32(0.25), np.int64(-7))]:
        assert same_bits(scaled(a, k, low), torch.where(a < 0, float(low), a * float(k)))
    compiled = torch.compile(scaled, fullgraph=True, dynamic=True, backend="aot_eager")
    for k in (0.5, 1.5, 2):
        assert same_bits(compiled(a, k, -1), scaled(a, k, -1))


def test_elementwise_rounds_and_saturates_into_8_bits(device):
    a = torch.tensor([-128, -3, 5, 127], dtype=torch.int8, device=device)
    assert kachel.elementwise("a * 1.5f", a=a).tolist() == [-128, -4, 8, 127]


FUNCTIONS = {
    "abs(x)": torch.abs,
    "floor(x)": torch.floor,
    "ceil(x)": torch.ceil,
    "sqrt(x)": torch.sqrt,
    "rsqrt(x)": torch.rsqrt,
    "exp(x)": torch.exp,
    "log(x)": torch.log,
    "tanh(x)": torch.tanh,
    "sigmoid(x)": torch.sigmoid,
    "relu(x)": torch.relu,
    "isnan(x)": lambda x: x.isnan().double(),
    "min(x, 1)": lambda x: x.clamp(max=1),
    "max(1, x)": lambda x: x.clamp(min=1),
    "clamp(x, -1, 2)": lambda x: x.clamp(-1, 2),
}


def test_each_function_has_a_small_relative_error(device):
    special = torch.tensor([0, torch.inf, torch.nan, 1, 1 + 2**-20])
    x = torch.cat([torch.logspace(-12, 1.5, 300), torch.linspace(0, 2, 207), special]).to(device)
    x = torch.cat([x, -x])
    expression = "".join(f"which == {i} ? {text} : " for i, text in enumerate(FUNCTIONS)) + "0"
    which = torch.arange(len(FUNCTIONS), dtype=torch.float32, device=device)[:, None]
    for (text, function), row in zip(FUNCTIONS.items(), kachel.elementwise(expression, x=x, which=which), strict=True):
        torch.testing.assert_close(
            row.double(), function(x.double()), rtol=4e-6, atol=0, equal_nan=True, msg=lambda m, t=text: f"{t}: {m}"
        )


def test_a_bad_expression_gives_the_compilers_first_error(device):
    out = torch.ones(8, device=device)
    with pytest.raises(ValueError, match=r"^expression does not compile: [^\n]*\bmissing\b[^\n]*$"):
        kachel.elementwise("a + missing", a=torch.zeros_like(out), out=out)
    assert out.eq(1).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "has 0 arrays"),
        (dict.fromkeys("abcdefghi", np.zeros(2, np.float32)), "has 9 arrays"),
        ({"a": np.zeros(2, np.float32), "b": np.zeros(3, np.float32)}, r"b has shape \(3,\)"),
        ({"a": np.zeros(2, np.int32)}, "a has .*int32"),
        ({"a": 1.5}, "has 0 arrays"),
        ({"a": np.zeros(2, np.float32), "k": 1e39}, "k is 1e.39: .* float32"),
        ({"a": np.zeros(2, np.float32), **dict.fromkeys("bcdefghij", 1)}, "has 9 numbers"),
        ({"a": np.zeros(2, np.float32), "k; //": 1}, "is called 'k"),
        ({"a) {} //": np.zeros(2, np.float32)}, "is called 'a"),
    ],
)
def test_elementwise_refuses_bad_arrays(arrays, message):
    with pytest.raises(ValueError, match=message):
        kachel.elementwise("a", **arrays)
