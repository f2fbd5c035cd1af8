"""convert on the causal language models of transformers: all of them under KACHEL_TEST_ALL, and otherwise a sample."""

import functools
import os
import random

import pytest

import architectures
import kachel
import reference
from architectures import NAMES, logits
from models import packed_names, values

# It chooses only the sample. The weights are always the same, so a full run vouches for every sample.
SEED = int(os.environ.get("KACHEL_TEST_SEED") or 0)
EVERYTHING = bool(os.environ.get("KACHEL_TEST_ALL"))
ALLOWED_ERROR = 0.05  # int8 changes each layer's result by about 0.005

pytestmark = pytest.mark.filterwarnings("ignore")  # the report on experts, and all that transformers has to say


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
