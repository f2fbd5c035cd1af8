"""Tools for the tests of torch.compile. Importing this skips them where there is no PyTorch."""

import pytest

import kachel

torch = pytest.importorskip("torch")


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def flat(values):
    if isinstance(values, kachel.Quantized):
        return [values.codes, values.scales]
    if isinstance(values, dict):
        return list(values.values())
    return [leaf for each in values for leaf in flat(each)] if isinstance(values, list | tuple) else [values]


def assert_same(results, expected):
    for result, wanted in zip(flat(results), flat(expected), strict=True):
        assert (result.dtype, result.shape, result.stride()) == (wanted.dtype, wanted.shape, wanted.stride())
        torch.testing.assert_close(result.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)
