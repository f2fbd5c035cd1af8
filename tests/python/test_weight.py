"""pack, and the packed weight's methods."""

import tracemalloc

import numpy as np
import pytest

import formats
import kachel
import reference
from reference import BF16, FP16, FP32, WEIGHT, K, N, assert_rounded, codes_and_scales, integers, normal


@pytest.mark.parametrize(
    ("format", "asked", "group_size"), [("bf16", None, None), ("int4", None, 128), ("int4", np.int64(-1), -1)]
)
def test_attributes(library, format, asked, group_size):
    w = kachel.pack(library.make(WEIGHT), format, group_size=asked)
    assert isinstance(w, kachel.PackedWeight)
    assert (w.shape, w.format, w.group_size, w.device) == ((N, K), format, group_size, library.device)


def test_repr():
    assert repr(kachel.pack(WEIGHT, "bf16")) == "kachel.PackedWeight(shape=(48, 256), format='bf16', device='cpu')"
    assert "format='int4', group_size=128, " in repr(kachel.pack(WEIGHT, "int4"))


@pytest.mark.parametrize(("format", "dtype"), [("bf16", BF16), ("fp16", FP16)], ids=str)
def test_unpack_gives_the_rounded_values(library, format, dtype):
    weight = normal((N, K), FP32)
    values = kachel.pack(library.make(weight), format).unpack()
    assert isinstance(values, library.array_class)
    assert_rounded(library.read(values), weight.astype(dtype), FP32)


@pytest.mark.parametrize("group_size", [128, 96, -1])
def test_codes_and_scales(library, group_size):
    codes, scales, values = codes_and_scales(group_size)
    w = kachel.pack(library.make(codes), "int4", group_size=group_size, scales=library.make(scales))
    assert_rounded(library.read(w.unpack()), values, FP32)


def test_the_source_may_change_afterwards():
    source = WEIGHT.copy()
    w = kachel.pack(source, "bf16")
    source[...] = 0
    assert_rounded(w.unpack(), WEIGHT, FP32)


def test_update(library):
    x, new = integers((6, K)), integers((N, K), seed=1)
    w = kachel.pack(library.make(WEIGHT), "bf16")
    w.update(library.make(new))
    assert_rounded(library.read(kachel.linear(library.make(x), w)), reference.linear(x, new))


def test_update_with_codes_and_scales(library):
    codes, scales, _ = codes_and_scales()
    w = kachel.pack(library.make(codes), "int4", scales=library.make(scales))
    x, (codes, scales, values) = integers((6, K)), codes_and_scales(seed=1)
    w.update(library.make(codes), library.make(scales))
    assert_rounded(library.read(kachel.linear(library.make(x), w)), reference.linear(x, values))


@pytest.mark.parametrize("shape", [(N, K), (2, N, K)])
@pytest.mark.parametrize(("kind", "part"), [("int4 with zeros", "zeros"), ("nvfp4", "global_scale")])
def test_codes_keep_what_is_left_out_and_floats_start_afresh(library, kind, part, shape):
    old, new = formats.of_kind(kind, shape), formats.of_kind(kind, shape, seed=1)
    w, arrays = old.pack(library), new.on(library)
    w.update(arrays["weight"], arrays["scales"])
    new.arrays[part] = old.arrays[part]
    np.testing.assert_array_equal(library.read(w.unpack()), library.read(new.pack(library).unpack()))
    floats = library.make(normal(shape))
    w.update(floats)
    afresh = kachel.pack(floats, old.format, symmetric=w.symmetric)
    np.testing.assert_array_equal(library.read(w.unpack()), library.read(afresh.unpack()))


def test_a_refused_update_keeps_the_values(library):
    w = kachel.pack(library.make(WEIGHT), "bf16")
    with pytest.raises(ValueError, match=rf"weight.*{N - 1}"):
        w.update(library.make(integers((N - 1, K))))
    assert_rounded(library.read(w.unpack()), WEIGHT, FP32)


def test_to_makes_an_independent_copy(library):
    weight = library.make(WEIGHT)
    w = kachel.pack(weight, "bf16")
    copy = w.to(library.device_object(weight))
    w.update(library.make(integers((N, K), seed=1)))
    assert copy.device == library.device
    assert isinstance(copy.unpack(), library.array_class)
    assert_rounded(library.read(copy.unpack()), WEIGHT, FP32)


def test_to_the_cpu_and_back(library):
    codes, scales, values = codes_and_scales()
    x = integers((6, K))
    on_cpu = kachel.pack(library.make(codes), "int4", scales=library.make(scales)).to("cpu")
    assert_rounded(np.asarray(on_cpu.unpack()), values, FP32)
    assert_rounded(kachel.linear(x, on_cpu), reference.linear(x, values))
    back = on_cpu.to(library.device)
    assert (back.format, back.group_size, back.device) == ("int4", 128, library.device)
    assert_rounded(library.read(back.unpack()), values, FP32)


def test_a_numpy_weight_unpacks_to_numpy_from_any_device(library):
    values = kachel.pack(WEIGHT, "bf16").to(library.device).unpack()
    assert isinstance(values, np.ndarray)
    assert_rounded(values, WEIGHT, FP32)


def numpy_bytes():
    snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    return sum(trace.size for trace in snapshot.traces)


def test_memory_comes_from_the_framework_and_goes_back():
    tracemalloc.start()
    try:
        w = kachel.pack(WEIGHT, "bf16")
        assert numpy_bytes() >= WEIGHT.nbytes
        copy = w.to("cpu")
        assert numpy_bytes() >= 2 * WEIGHT.nbytes
        del w, copy
        assert numpy_bytes() == 0
    finally:
        tracemalloc.stop()


def test_the_allocators_error_reaches_the_caller(monkeypatch):
    def exhausted(*_):
        raise MemoryError("no memory is left")

    monkeypatch.setattr(kachel._frameworks.NUMPY, "empty", exhausted)
    with pytest.raises(MemoryError, match="no memory is left"):
        kachel.pack(WEIGHT, "bf16")
