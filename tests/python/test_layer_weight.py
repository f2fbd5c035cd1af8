"""A converted layer's weight, read as a tensor by model code, and used as a packed weight by its owner."""

import copy

import pytest

import kachel
from models import X, dense, tensor, torch
from reference import K, N

functional = torch.nn.functional

PRODUCTS = {
    "linear": lambda layer, x: functional.linear(x, layer.weight, layer.bias),
    "x @ w.T": lambda layer, x: x @ layer.weight.T,
    "matmul": lambda layer, x: torch.matmul(x, layer.weight.data.t()),
    "w @ x": lambda layer, x: layer.weight @ x.transpose(1, 2),
    "w @ vector": lambda layer, x: layer.weight.detach() @ x[0, 0],
    "its dtype and device": lambda layer, x: layer(x.float().to(layer.weight.device, layer.weight.dtype)),
    "its device's type": lambda layer, x: layer(x) * (layer.weight.device.type == x.device.type),
    "its shape": lambda layer, x: layer(x) + layer.weight.shape[0] - layer.weight.size(1) + layer.weight.ndim,
}
OTHER_USES = {
    "a cast": lambda layer, x: functional.linear(x.float(), layer.weight.to(torch.float32)),
    "a slice": lambda layer, x: functional.linear(x[..., :32], layer.weight[:, :32]),
    "a view": lambda layer, x: layer.weight.view(2, -1, K).transpose(1, 2) * 2,
    "the other product": lambda layer, x: x[..., :N] @ layer.weight,
    "a square": lambda layer, x: layer.weight**2,
    "arithmetic": lambda layer, x: (
        (layer.weight - 1) * (layer.weight / 2) + layer.weight * 3 - (layer.weight - x[0, 0])
    ),
    "a list": lambda layer, x: torch.cat([layer.weight, 1 - layer.weight]).relu_(),
}
USES = PRODUCTS | OTHER_USES


def both(device="cpu"):
    return kachel.nn.convert(dense().to(device), "bf16"), dense()


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reading_gives_what_the_float_weight_gave(torch_library, monkeypatch, name, mode):
    (layer, original), x = both(torch_library.device), torch_library.make(X)
    if name in PRODUCTS:  # they run on the packed weight
        monkeypatch.delattr(kachel.PackedWeight, "_unpack_for")
    with mode():
        result, expected = USES[name](layer, x), USES[name](original, x.cpu())
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0)


@torch.no_grad()
def test_reading_compiles_into_one_graph(torch_library):
    (layer, original), x = both(torch_library.device), torch_library.make(X)
    torch.compiler.reset()
    compiled = torch.compile(lambda *both: [use(*both) for use in USES.values()], fullgraph=True, backend="aot_eager")
    expected = [use(original, x.cpu()) for use in USES.values()]
    torch.testing.assert_close(compiled(layer, x), expected, rtol=0, atol=0, check_device=False)


@torch.no_grad()
def test_the_compiler_keeps_the_order_of_square_matrices():
    def products(layer, x):
        return layer.weight @ x, x @ layer.weight, x @ layer.weight.T

    x = dense(N, N, seed=1).weight.detach()
    torch.compiler.reset()
    results = torch.compile(products, backend="aot_eager")(kachel.nn.convert(dense(N, N), "bf16"), x)
    torch.testing.assert_close(results, products(dense(N, N), x), rtol=0, atol=0)


def test_a_gradient_flows_through_a_product():
    inputs = [tensor(X).requires_grad_() for _ in range(2)]
    for layer, x in zip(both(), inputs, strict=True):
        (layer.weight @ x.mT).sum().backward()
    assert torch.equal(inputs[0].grad, inputs[1].grad)


def test_the_dtype_follows_the_model():
    layer = kachel.nn.convert(dense(bias=False).float(), "bf16")
    assert layer.weight.dtype is torch.float32
    assert copy.deepcopy(layer.half()).weight.dtype is torch.float16
    assert layer.weight.device == layer.weight.to("cpu").device == torch.device("cpu")


def test_the_weight_of_a_conv1d_reads_as_it_lay():
    original = pytest.importorskip("transformers.pytorch_utils").Conv1D(N, K).bfloat16()
    original.weight.data = dense().weight.data.T.contiguous()
    layer = kachel.nn.convert(copy.deepcopy(original), "bf16")
    assert (layer.weight.size(), layer.nf, layer.weight.shape) == ((K, N), N, (N, K))
    assert torch.equal(tensor(X) @ layer.weight, tensor(X) @ original.weight)
    assert torch.equal(layer.weight[3], original.weight[3])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_is_an_error_and_never_lost(mode):
    layer, original = both()
    w = layer.weight
    for write in [
        lambda: w.data.zero_(),
        lambda: w.T.copy_(original.weight.T),
        lambda: w[:2].view(-1).mul_(2),
        lambda: w.chunk(2)[1].__setitem__(0, 1),
        lambda: w.__setitem__(0, 1),
        lambda: torch.neg(original.weight, out=w),
        lambda: torch.nn.init.normal_(w),
        lambda: w.requires_grad_(),
        lambda: setattr(layer, "weight", original.weight),
    ]:
        with mode(), pytest.raises(RuntimeError, match="is packed"):
            write()
    with pytest.raises(AttributeError):
        w.data = original.weight
    assert not hasattr(w, "data_ptr")


def test_it_is_still_a_packed_weight(tmp_path):
    (layer, original), x = both(), tensor(X)
    w, floats = layer.weight, original.weight.detach().float()
    assert isinstance(w, kachel.PackedWeight)
    assert (w.shape, w.format, w.device, w.group_size) == ((N, K), "bf16", "cpu", None)
    assert torch.equal(kachel.linear(x, w), functional.linear(x, original.weight))
    assert torch.equal(w.shard(0, 1, 2).unpack(), floats[N // 2 :])
    kachel.save(tmp_path / "w.safetensors", {"w": w})
    assert (kachel.load(tmp_path / "w.safetensors")["w"].unpack() == floats.numpy()).all()
    duplicate, sharer = w.to("cpu"), kachel.nn.Linear(w)
    w.update(-original.weight.detach())
    assert torch.equal(duplicate.unpack(), floats)
    assert torch.equal(sharer.weight.unpack(), -floats)
