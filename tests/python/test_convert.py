"""kachel.nn.convert."""

import copy
import gc
import warnings
import weakref

import numpy as np
import pytest

import kachel
import reference
from models import Model, X, assert_same_output, dense, layer_of, packed_names, tensor, torch, values
from reference import BF16, FP32, K, N, assert_rounded, integers

functional = torch.nn.functional


def test_convert_keeps_a_head_that_is_tied_to_the_embedding(torch_library):
    model = Model().to(torch_library.device).eval()
    float_weight = weakref.ref(model.layers[0].proj.weight)
    assert kachel.nn.convert(model, "bf16") is model
    gc.collect()
    assert packed_names(model) == ["layers.0.proj", "layers.0.back"]
    assert float_weight() is None
    assert model.head.weight is model.embedding.weight
    assert not any(module.training for module in model.modules())
    assert_same_output(model, Model())


def test_a_converted_model_copies_moves_and_loads(torch_library):
    model = kachel.nn.convert(Model(), "bf16", device=torch_library.device)
    assert model.layers[0].proj.weight.device == str(model.head.weight.device) == torch_library.device
    duplicate = copy.deepcopy(model)
    model.load_state_dict(kachel.nn.convert(Model(seed=1), "bf16").state_dict())
    assert_same_output(model, Model(seed=1))
    model.load_state_dict(Model(seed=2).state_dict())
    assert_same_output(model, Model(seed=2))
    assert_same_output(duplicate.float().cpu().bfloat16(), Model())
    assert duplicate.layers[0].proj.weight.device == "cpu"
    with pytest.raises(ValueError, match=r"device is .*meta"):
        duplicate.layers[0].back.to("meta")


def test_tied_layers_stay_tied(torch_library):
    shared, twin = dense(), dense(seed=1)
    twin.weight = shared.weight
    model = kachel.nn.convert(torch.nn.ModuleList([shared, twin, shared]), "bf16")
    model = copy.deepcopy(model.to(torch_library.device))
    model[0].load_state_dict(layer_of(torch_library)[0].state_dict())
    assert model[0] is model[2]
    assert model[0].weight is model[1].weight
    assert model[1].weight.format == "int4"
    assert not torch.equal(model[0].bias, model[1].bias)
    assert packed_names(kachel.nn.convert(torch.nn.ModuleList([shared, twin]), "bf16", skip=["1"])) == []


@pytest.mark.parametrize(
    ("skip", "converted"),
    [
        ("back", ["layers.0.proj"]),
        (["layers.0"], []),
        (["0.p*"], ["layers.0.back"]),
        (["head", "proj"], ["layers.0.back"]),
    ],
)
def test_skip(skip, converted):
    assert packed_names(kachel.nn.convert(Model(), "bf16", skip=skip)) == converted


def test_a_layer_alone_is_returned_converted():
    layer = kachel.nn.convert(dense(), "int4", group_size=-1)
    assert (layer.weight.format, layer.weight.group_size) == ("int4", -1)


def test_the_progress_bar(capsys):
    kachel.nn.convert(Model(), "bf16")
    assert capsys.readouterr().err == ""
    kachel.nn.convert(Model(), "bf16", progress=True)
    assert "2/2" in capsys.readouterr().err


def test_convert_refuses_before_it_changes_anything():
    model, hooked = Model(), Model()
    hooked.layers[0].back.register_state_dict_post_hook(lambda *_: None)
    for arguments, error, message in [
        ({"skip": ["pro"]}, ValueError, "skip has 'pro', which matches no module"),
        ({"skip": [model.head]}, TypeError, "skip is"),
        ({"format": "int3"}, ValueError, "format is 'int3'"),
        ({"group_size": 17}, ValueError, r"layers\.0\.proj cannot be packed: group_size"),
        ({"device": "gpu"}, ValueError, "device is 'gpu'"),
        ({"model": model.state_dict()}, TypeError, "model is of type OrderedDict"),
        ({"model": hooked}, ValueError, r"layers\.0\.back cannot be packed.*hook on its state_dict"),
        ({"model": Model().to("meta")}, ValueError, "meta device"),
    ]:
        with pytest.raises(error, match=message):
            kachel.nn.convert(**{"model": model, "format": "int4"} | arguments)
    assert packed_names(model) == packed_names(hooked) == []


def test_pytorchs_own_transformer_layer():
    """It reads some weights past their modules."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(K, 4, N, batch_first=True, dtype=torch.bfloat16).eval()
    with pytest.warns(UserWarning, match="MultiheadAttention never calls its out_proj"):
        converted, x = kachel.nn.convert(copy.deepcopy(layer), "bf16"), tensor(X)
    assert packed_names(converted) == ["linear1", "linear2"]
    with torch.no_grad():
        assert reference.relative_error(values(converted(x)), values(layer(x))) < 1e-2


def test_conv1d():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D(K, K).bfloat16()
    first, second, bias = integers((K, K)), integers((K, K), seed=1), integers(K)
    conv1d.load_state_dict({"weight": tensor(first), "bias": tensor(bias)})
    layer = kachel.nn.convert(conv1d, "bf16")
    np.testing.assert_array_equal(
        values(layer(tensor(X))), reference.linear(X, first.T, bias).astype(BF16).astype(float)
    )
    layer.load_state_dict({"weight": tensor(second), "bias": tensor(bias)})
    assert_rounded(layer.weight.unpack().numpy(), second.T, FP32)


# ---- All or nothing


@pytest.mark.parametrize(
    ("format", "bad"), [("int4", torch.nan), ("int4", -torch.inf), ("int8", 3e38), ("fp16", -7e4), ("fp16", torch.nan)]
)
def test_a_bad_value_in_the_last_layer_leaves_the_first(torch_library, format, bad):
    model = torch.nn.Sequential(dense(), dense()).to(torch_library.device)
    model[1].weight.data[5, 7] = bad
    with pytest.raises(ValueError, match=r"1 cannot be packed: weight\[5, 7\]"):
        kachel.nn.convert(model, format)
    assert packed_names(model) == []


def test_what_only_a_later_layer_or_the_move_refuses_leaves_the_first():
    half_made = torch.nn.Sequential(dense(k=8), torch.nn.LayerNorm(N, device="meta"))
    for model, options, message in [
        (torch.nn.Sequential(dense(k=8), dense()), {"group_size": 24}, "1 cannot be packed: group_size is 24"),
        (torch.nn.Sequential(dense(), dense().double()), {}, "1 cannot be packed: weight has dtype float64"),
        (half_made, {"device": "cpu"}, r"1\.weight is on the meta device"),
    ]:
        with pytest.raises(ValueError, match=message):
            kachel.nn.convert(model, "int4", **options)
        assert packed_names(model) == []


def test_each_float_weight_is_freed_before_the_next_is_packed(monkeypatch):
    model = torch.nn.Sequential(dense(), dense(), dense())
    floats, alive = [weakref.ref(layer.weight.untyped_storage()) for layer in model], []

    def pack(weight, *arguments, **options):
        if weight.shape == (N, K):
            alive.append(sum(each() is not None for each in floats))
        return kachel.pack(weight, *arguments, **options)

    monkeypatch.setattr(kachel.nn._convert, "pack", pack)
    kachel.nn.convert(model, "bf16")
    assert alive == [3, 2, 1]


# ---- A model as from_pretrained leaves it


def at_an_odd_address(parameter):
    mapped = torch.frombuffer(bytearray(parameter.nbytes + 1), dtype=torch.uint8, offset=1)
    mapped.copy_(parameter.detach().flatten().view(torch.uint8))
    return torch.frombuffer(mapped.numpy(), dtype=parameter.dtype).view(parameter.shape)


def test_weights_and_biases_at_odd_addresses():
    model = Model()
    for parameter in model.layers.parameters():
        parameter.data = at_an_odd_address(parameter)
        assert parameter.data_ptr() % 2
    assert_same_output(kachel.nn.convert(model, "bf16"), Model())
    model.load_state_dict({name: at_an_odd_address(each) for name, each in Model(1).state_dict().items()})
    assert_same_output(model, Model(1))


def test_the_hooks_of_a_device_map_go_on_working():
    hooks = pytest.importorskip("accelerate.hooks")

    class Negate(hooks.ModelHook):
        def post_forward(self, module, output):
            return -output

    layer = kachel.nn.convert(hooks.add_hook_to_module(dense(), Negate()), "bf16")
    assert torch.equal(layer(tensor(X)), -dense()(tensor(X)))
    assert torch.equal(hooks.remove_hook_from_module(layer)(tensor(X)), dense()(tensor(X)))
    with pytest.raises(ValueError, match="a forward of its own"):
        kachel.nn.convert(hooks.add_hook_to_module(with_own_forward(dense()), Negate()), "bf16")


def test_a_layer_that_a_16_bit_model_keeps_in_float32_stays():
    model = torch.nn.Sequential(dense(), dense().float())
    model.dtype = torch.bfloat16
    with pytest.warns(UserWarning, match=r"50% in 1\.weight: the model keeps the layer in float32"):
        assert packed_names(kachel.nn.convert(model, "bf16")) == ["0"]


# ---- What a layer does


def with_own_forward(layer):
    layer.forward = lambda x: x
    return layer


def test_hooks_and_attributes_are_kept():
    model, seen = torch.nn.Sequential(dense()), []
    model[0].factor = 2
    handles = [
        model[0].register_forward_pre_hook(lambda _, args, kwargs: ((-args[0],), kwargs), with_kwargs=True),
        model[0].register_forward_hook(lambda layer, _, y: y * layer.factor),
        model[0].register_full_backward_hook(lambda layer, *_: seen.append(layer)),
    ]
    y = kachel.nn.convert(model, "bf16")(tensor(X).requires_grad_())
    y.sum().backward()
    assert torch.equal(y, 2 * dense()(-tensor(X)))
    assert seen == [model[0]]
    for handle in handles:
        handle.remove()
    assert torch.equal(model(tensor(X)), dense()(tensor(X)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_own_forward, "a forward of its own"),
        (lambda layer: layer.register_load_state_dict_pre_hook(print), "a hook on its state_dict"),
        (lambda layer: layer.register_backward_hook(print), "register_backward_hook"),
    ],
)
def test_what_cannot_be_kept_is_refused_unless_it_is_skipped(change, cause):
    model = torch.nn.Sequential(dense(), dense())
    change(model[1])
    with pytest.raises(ValueError, match=f"1 cannot be packed.*{cause}.*skip"):
        kachel.nn.convert(model, "bf16")
    assert packed_names(model) == []
    assert packed_names(kachel.nn.convert(model, "bf16", skip=["1"])) == ["0"]


def of_subclass(bias=True, **members):
    layer = dense(bias=bias)
    layer.__class__ = type("Special", (torch.nn.Linear,), members)
    return torch.nn.Sequential(layer)


def plain(self, x):
    return torch.nn.Linear.forward(self, x)


def with_bias(self, product):
    return product if self.bias is None else product + self.bias


THE_SAME = {
    "no forward": {"reset_parameters": lambda self: None},
    "the base's": {"forward": plain},
    "an operator": {"forward": lambda self, x: with_bias(self, x @ self.weight.T)},
    "matmul": {"forward": lambda self, x: with_bias(self, torch.matmul(x, self.weight.transpose(0, 1)))},
    "a cast": {"forward": lambda self, x: functional.linear(x, self.weight.to(x.dtype), bias=self.bias)},
}
SOMETHING_ELSE = {
    "a clamp that few inputs reach": {"forward": lambda self, x: plain(self, x).clamp(max=1e30)},
    "dropout in training": {"forward": lambda self, x: functional.dropout(plain(self, x), 0.5, self.training)},
    "a flag": {"forward": lambda self, x: -x if getattr(self, "bypass", False) else plain(self, x)},
    "a branch on x": {"forward": lambda self, x: x if x.dtype == torch.float16 else plain(self, x)},
    "a record": {"forward": lambda self, x: setattr(self, "last", x) or plain(self, x)},
    "no bias": {"forward": lambda self, x: x @ self.weight.T},
    "no transpose": {"forward": lambda self, x: x @ self.weight + self.bias},
    "another argument": {"forward": lambda self, x, negate=False: -x if negate else plain(self, x)},
    "a method": {"decode": lambda self, y: y @ self.weight},
    "its own call": {"__call__": lambda self, x: x},
}


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("name", THE_SAME)
def test_a_subclass_that_computes_the_same_is_packed(name, bias):
    assert packed_names(kachel.nn.convert(of_subclass(bias, **THE_SAME[name]), "bf16")) == ["0"]


@pytest.mark.parametrize("name", SOMETHING_ELSE)
def test_any_other_subclass_stays(name):
    with pytest.warns(UserWarning, match=r"100% in 0\.weight: .*Special"):
        assert packed_names(kachel.nn.convert(of_subclass(**SOMETHING_ELSE[name]), "bf16")) == []


def test_a_layer_whose_weight_is_computed_stays():
    from torch.nn.utils import parametrizations, prune

    model = torch.nn.Sequential(prune.identity(dense(), "weight"), parametrizations.weight_norm(dense()), dense())
    with pytest.warns(UserWarning, match="holds more than a weight and a bias"):
        assert packed_names(kachel.nn.convert(model, "bf16")) == ["2"]


def test_a_layer_without_a_dense_weight_stays():
    model = torch.nn.Sequential(dense(), dense(), torch.nn.LazyLinear(N), dense())
    model[0].weight, model[1].weight = None, torch.nn.Parameter(model[1].weight.detach().to_sparse())
    with pytest.warns(UserWarning, match=r"1\.weight: .*not a plain dense tensor"):
        assert packed_names(kachel.nn.convert(model, "bf16")) == ["3"]


# ---- The report


def with_experts(count):
    experts = torch.nn.ParameterDict({"up": torch.empty(count, N, K)})
    layers = torch.nn.Sequential(*(dense() for _ in range(5)))
    return torch.nn.ModuleDict({"embedding": torch.nn.Embedding(5000, K), "layers": layers, "experts": experts})


def test_a_large_unpacked_share_is_reported_once():
    with pytest.warns(UserWarning, match="Kachel leaves 75%") as said:
        kachel.nn.convert(with_experts(15), "bf16")
    (warning,) = said
    assert "75% in experts.up: ParameterDict is not a linear layer" in str(warning.message)
    assert warning.filename == __file__


def test_a_small_or_expected_share_is_not_reported():
    with warnings.catch_warnings(action="error"):
        assert len(packed_names(kachel.nn.convert(with_experts(1), "bf16"))) == 5
        assert len(packed_names(kachel.nn.convert(with_experts(15), "bf16", skip=["experts"]))) == 5
