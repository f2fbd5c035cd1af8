"""convert on the causal language models of transformers: all of them under KACHEL_TEST_ALL, and otherwise a sample."""

import copy
import functools
import os
import random

import pytest

import architectures
import kachel
import moe_models
import reference
from architectures import NAMES, logits, transformers
from experts import ALLOWED_ERROR as ALLOWED_ERROR_OF_EXPERTS
from models import packed_names, torch, values

# It chooses only the sample. The weights are always the same, so a full run vouches for every sample.
SEED = int(os.environ.get("KACHEL_TEST_SEED") or 0)
EXPERTS_CLASSES = architectures.experts_classes()
# These have a norm and no gate, a gate with a limit, and the gate of Gemma.
UNUSUAL_EXPERTS = [name for name in EXPERTS_CLASSES if name.startswith(("ergo.", "deepseek_v4.", "gemma4."))]
EVERYTHING = bool(os.environ.get("KACHEL_TEST_ALL"))
ALLOWED_ERROR = 0.05  # int8 changes each layer's result by about 0.005

pytestmark = pytest.mark.filterwarnings(
    "ignore"
)  # the report on what stays unpacked, and all that transformers has to say


@functools.cache
def error_after_convert(name, format):
    """None if the tiny model does not run in the first place."""
    try:
        model = architectures.tiny(name)
        before = logits(model)
    except Exception:
        return None
    kachel.nn.convert(model, format)
    assert packed_names(model)
    assert not [each for each in model.modules() if hasattr(each, "_apply_gate")]
    return reference.relative_error(values(logits(model)), values(before))


@pytest.mark.parametrize("name", NAMES if EVERYTHING else sorted(random.Random(SEED).sample(NAMES, 4)))
def test_the_logits_stay_close(name):
    if (error := error_after_convert(name, "int8")) is None:
        pytest.skip("the tiny model does not run unconverted")
    # A few random models magnify any rounding. That shrinks with a finer format, and a fault of convert would not.
    assert error < ALLOWED_ERROR or error_after_convert(name, "fp16") < min(ALLOWED_ERROR, error / 3)


@pytest.mark.parametrize("name", ["falcon", "mamba"])
def test_a_subclass_and_a_product_with_the_weight(name):
    assert error_after_convert(name, "int8") < ALLOWED_ERROR


@pytest.mark.skipif(not EVERYTHING, reason="converts every architecture: set KACHEL_TEST_ALL")
def test_nine_in_ten_run_and_nine_in_ten_of_those_stay_close_in_int8():
    errors = [error for name in NAMES if (error := error_after_convert(name, "int8")) is not None]
    close = sum(error < ALLOWED_ERROR for error in errors)
    print(f"Of {len(NAMES)} architectures, {len(errors)} run, and {close} stay close in int8.")
    assert len(errors) >= 0.9 * len(NAMES)
    assert close >= 0.9 * len(errors)


@pytest.mark.parametrize("name", EXPERTS_CLASSES if EVERYTHING else UNUSUAL_EXPERTS)
@torch.no_grad()
def test_packed_experts_compute_what_their_own_forward_does(name):
    """The sums are large enough to meet any gate's limit."""
    dense = architectures.tiny_experts(name)
    layer = kachel.nn.convert(copy.deepcopy(dense), "int4", group_size=32)
    dense.load_state_dict(dense.state_dict() | moe_models.float_tensors(layer, dense))
    x, weights = (2 * torch.randn(7, layer.w1.shape[2])).bfloat16().float(), torch.rand(7, 2)
    ids = torch.rand(7, layer.num_experts).argsort()[:, :2]
    error = reference.relative_error(values(layer(x, ids, weights)), values(dense(x, ids, weights)))
    assert error < ALLOWED_ERROR_OF_EXPERTS


@pytest.mark.skipif(not EVERYTHING, reason="saves every architecture with experts: set KACHEL_TEST_ALL")
@pytest.mark.parametrize("name", NAMES)
def test_saved_experts_come_back(tmp_path, name):
    folder = transformers.CONFIG_MAPPING[name].__module__.split(".")[-2]
    if not any(each.startswith(f"{folder}.") for each in EXPERTS_CLASSES) or error_after_convert(name, "int8") is None:
        pytest.skip("it has no experts, or does not run")
    model = kachel.nn.convert(architectures.tiny(name), "int8")
    model.save_pretrained(tmp_path)
    again = kachel.nn.load(architectures.tiny(name), tmp_path)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
