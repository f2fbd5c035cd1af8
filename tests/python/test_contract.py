"""The lines of the contract that concern PyTorch, for each operator in the table. tests/contract has the others."""

import functools
import os

import pytest

import kachel
from compiling import assert_same, compiled, flat, torch
from gpu import capture, hold_stream, random_bf16
from kachel._call import OPERATORS, call
from kachel._frameworks._torch_operators import operator_call
from kachel._native import WeightInfo

SEED = int(os.environ.get("KACHEL_TEST_SEED") or 0)
ROUNDS = range(4 if os.environ.get("KACHEL_TEST_ALL") == "1" else 1)
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def tensors_in(values):
    return [each for each in flat(values) if isinstance(each, torch.Tensor)]


def with_weights(arguments, device):
    generator = torch.Generator(device).manual_seed(SEED)

    def packed(info):
        values = torch.randn(info.shape, generator=generator, device=device, dtype=torch.bfloat16)
        return kachel.pack(
            values / 8, info.format.name, gated=info.gated, activations="int8" if info.two_level else None
        )

    return tuple(packed(each) if isinstance(each, WeightInfo) else each for each in arguments)


def with_updates(function, name):
    """Makes an operator that updates arrays in place work on copies of them, and return those before its results."""
    roles = [each.role for each in OPERATORS[name].parameters if each.role != "result"]
    places = [place for place, role in enumerate(roles) if role == "updated"]

    def on_copies(*arguments):
        own = [each.clone() if place in places else each for place, each in enumerate(arguments)]
        returned = function(*own)
        return [own[place] for place in places] + ([] if returned is None else flat(returned))

    return on_copies if places else function


def small_sample(name, device, round):
    """It has work to do. It has no float8, and gives no NaN, on which opcheck's own comparisons fail."""
    for seed in range(1000 * (SEED + round), 1000 * (SEED + round + 1)):
        arguments = OPERATORS[name].sample(seed, torch.empty(1, device=device))
        has_float8 = any("float8" in str(each.dtype) for each in tensors_in(arguments))
        makes_float8 = any(each in ("fp8", "bf8") for each in arguments if isinstance(each, str))
        if all(each.numel() > 1 for each in tensors_in(arguments)) and not has_float8 and not makes_float8:
            arguments = with_weights(arguments, device)
            results = with_updates(functools.partial(call, name), name)(*arguments)
            if not any(each.isnan().any() for each in tensors_in(results)):
                return arguments
    raise AssertionError(f"no sample of {name} suits opcheck")


@pytest.mark.parametrize("round", ROUNDS)
@pytest.mark.parametrize("name", OPERATORS)
def test_it_is_a_well_formed_operator_and_compiles(name, round, torch_library):
    torch.compiler.reset()
    arguments = small_sample(name, torch_library.device, round)
    results = with_updates(functools.partial(call, name), name)(*arguments)
    assert OPERATORS[name].find_fault(arguments, flat(results)) == ""
    assert_same(with_updates(compiled(lambda *arguments: call(name, *arguments)), name)(*arguments), results)
    torch.library.opcheck(*operator_call(name, arguments, ""))

    roles = [each.role for each in OPERATORS[name].parameters if each.role != "result"]
    if "output" in roles:
        if "updated" in roles:
            (results,) = results[roles.count("updated") :]
        # Of several results, the first is the one that a caller can give.
        blank = [torch.zeros_like(each) for each in flat(results[0] if isinstance(results, tuple) else results)]
        out = blank if isinstance(results, list) else blank[0]
        arguments = tuple(out if role == "output" else each for role, each in zip(roles, arguments, strict=True))
        returned = compiled(lambda *arguments: call(name, *arguments))(*arguments)
        assert [each.data_ptr() for each in flat(returned)[: len(blank)]] == [each.data_ptr() for each in blank]
        assert_same(returned, results)
        torch.library.opcheck(*operator_call(name, arguments, ""))


def test_the_verifier_wants_each_result():
    arguments = small_sample("topk", "cpu", 0)
    with pytest.raises(ValueError, match="none for values"):
        OPERATORS["topk"].find_fault(arguments, [])


def bits(tensor):
    return tensor.view(INTEGERS[tensor.element_size()])


def differs(results, expected):
    """Gives a flag on the device, so that nothing waits."""
    pairs = zip(flat(results), flat(expected), strict=True)
    return torch.stack([(bits(result) != bits(wanted)).any() for result, wanted in pairs]).any()


class LargeCall:
    """A call that fills the GPU, with two sets of values for its inputs, and what each gives on an idle GPU."""

    def __init__(self, name):
        self.run = with_updates(functools.partial(call, name), name)
        self.arguments = with_weights(OPERATORS[name].sample(SEED, torch.empty(1, device="cuda"), large=True), "cuda")
        inputs = tensors_in(self.arguments)
        self.values = [[each.clone() for each in inputs], [self.changed(each) for each in inputs]]
        self.expected = []
        for version in (0, 1):
            self.load(version)
            torch.cuda.synchronize()
            self.expected.append(self())
            torch.cuda.synchronize()
        assert differs(*self.expected)

    @staticmethod
    def changed(tensor):
        if tensor.dtype == torch.int32:
            return tensor // 2  # Offsets and lengths stay valid.
        return bits(tensor).roll(1, -1).view(tensor.dtype) if tensor.element_size() == 1 else tensor * -0.5

    def load(self, version):
        for tensor, values in zip(tensors_in(self.arguments), self.values[version], strict=True):
            bits(tensor).copy_(bits(values))

    def __call__(self):
        return self.run(*self.arguments)


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.gpu) for name in OPERATORS])
def large(request):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    yield LargeCall(request.param)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def test_it_joins_the_current_stream_and_does_not_wait(large):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        large.load(0)
        large()  # A first allocation on this stream may wait for the device.
        torch.cuda.synchronize()
        hold_stream(500_000_000)
        released = torch.cuda.Event()
        released.record()
        large.load(1)
        results = large()
        has_waited = released.query()
    torch.cuda.synchronize()
    assert not has_waited
    assert not differs(results, large.expected[1])


def test_a_graph_replays_on_other_values_and_offsets(large):
    large.load(0)
    graph, results = capture(large)
    for version in (1, 0, 1):
        large.load(version)
        for result in flat(results):
            bits(result).fill_(77)
        graph.replay()
        assert not differs(results, large.expected[version])


def test_it_gives_the_same_bits_1000_times_beside_other_work(large):
    other, busy = torch.cuda.Stream(), random_bf16(2048, 2048, seed=0)
    wrong = torch.zeros(1000, dtype=torch.bool, device="cuda")
    torch.cuda.synchronize()
    for repeat in range(len(wrong)):
        # Results that an earlier call left in the same memory are right only while the inputs stay the same.
        version = repeat // 10 % 2
        if repeat % 10 == 0:
            large.load(version)
        with torch.cuda.stream(other):
            busy[: 256 * (1 + repeat % 8)] @ busy
        wrong[repeat] = differs(large(), large.expected[version])
    torch.cuda.synchronize()
    assert wrong.nonzero().flatten().tolist() == []
