"""convert on the causal language models of transformers: all of them under KACHEL_TEST_ALL, and otherwise a sample."""

import os
import random

import pytest

import architectures
import kachel
import reference
from architectures import NAMES, logits
from models import values

SEED = int(os.environ.get("KACHEL_TEST_SEED") or 0)
EVERYTHING = bool(os.environ.get("KACHEL_TEST_ALL"))
ALLOWED_ERROR = 0.05  # int8 changes each layer's result by about 0.005

pytestmark = pytest.mark.filterwarnings("ignore")  # the report on experts, and all that transformers has to say


def model_and_logits(name):
    """None if the tiny model does not run in the first place."""
    try:
        model = architectures.tiny(name, SEED)
        before = logits(model)
    except Exception:
        return None
    return (model, before) if before.isfinite().all() else None


def check_converted(model, before):
    kachel.nn.convert(model, "int8")
    assert any(isinstance(module, kachel.nn.Linear) for module in model.modules())
    assert reference.relative_error(values(logits(model)), values(before)) < ALLOWED_ERROR


@pytest.mark.parametrize("name", NAMES if EVERYTHING else sorted(random.Random(SEED).sample(NAMES, 4)))
def test_the_logits_stay_close(name):
    check_converted(*model_and_logits(name) or pytest.skip("the tiny model does not run unconverted"))


@pytest.mark.parametrize("name", ["falcon", "mamba"])
def test_a_subclass_and_a_product_with_the_weight(name):
    check_converted(*model_and_logits(name))


@pytest.mark.skipif(not EVERYTHING, reason="builds every architecture: set KACHEL_TEST_ALL")
def test_few_architectures_are_skipped():
    skipped = [name for name in NAMES if model_and_logits(name) is None]
    assert len(skipped) < len(NAMES) / 10, skipped
