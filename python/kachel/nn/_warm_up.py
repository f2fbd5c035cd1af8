"""Compiles all kernels that a model can need."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .. import _native
from .._call import outside_graphs
from .._ops.linear import grouped_linear
from .._ops.moe import moe_sort
from .._ops.row import quantize
from . import _model
from ._experts import Experts
from ._fused._rehearsal import rehearsals_of, runs_fused
from ._linear import Linear
from ._operators import MOST_ROWS_UNQUANTISED

Rehearsal = Callable[[], object]


@outside_graphs
def warm_up(model: Any, *, dtype: Any = None, progress: bool | None = None) -> Any:
    """Compiles, on all cores, the kernels for any prompt and batch, and returns the model. Call it after `fuse`.

    Args:
        model: a torch.nn.Module with packed layers, on the device where it will run.
        dtype: the type of the layers' inputs. By default it is that of each layer's `weight`.
        progress: whether to show a progress bar. By default only on a terminal.
    """
    _model.check_model(model)
    if dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"dtype is {dtype!r}: use torch.bfloat16, torch.float16, torch.float32 or None")
    with torch.no_grad():
        rehearsals = _all_rehearsals(model, dtype)
    # Layers mostly need the same kernels, so many threads only wait. There must be enough to reach those that do not.
    with ThreadPoolExecutor(max(48, 2 * (os.cpu_count() or 1))) as pool:
        futures = [pool.submit(_rehearse, calls) for calls in rehearsals]
        try:
            for future in _model.with_progress(futures, "Compiling", progress, "call"):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
    return model


def _rehearse(calls: Rehearsal) -> None:
    """Kachel's operators compile in place of running, so their results hold anything."""
    with torch.no_grad():
        _native.warm_up_calls(calls)


def _all_rehearsals(model: Any, dtype: Any) -> list[Rehearsal]:
    """In the order of the modules, so that the first ones are of all kinds."""
    by_module: dict[Any, list[Rehearsal]] = {module: [] for module in model.modules()}
    fused = {each for module in by_module if runs_fused(module) for each in module.modules()}
    for module, own in by_module.items():
        for concerned, calls in rehearsals_of(module):
            by_module[concerned].append(calls)
        if isinstance(module, Experts) or (isinstance(module, Linear) and module not in fused):
            call: Any = _call_linear if isinstance(module, Linear) else _call_experts
            # An operator's rehearsal covers every number of rows, but the module quantises only from some number on.
            for rows in (2, MOST_ROWS_UNQUANTISED + 1) if module.activations else (2,):
                own.append(functools.partial(call, module, rows, dtype))
    return [calls for own in by_module.values() for calls in own]


def _call_linear(layer: Linear, rows: int, dtype: Any) -> None:
    """This is not the module's call, since no hook should see such values, and no rank should wait for another."""
    weight = layer.weight
    Linear.forward(layer, torch.empty(rows, layer.in_features, dtype=dtype or weight.dtype, device=str(weight.device)))


def _call_experts(layer: Experts, rows: int, dtype: Any) -> None:
    """With one slot, the rehearsal meets every small number of ids. With all, each expert gets all the rows."""
    first = layer._store1
    x = torch.empty(rows, layer.w1.shape[2], dtype=dtype or first.weight.dtype, device=layer.w1.device)
    ids = x.new_zeros(rows, layer.num_experts if rows > MOST_ROWS_UNQUANTISED else 1, dtype=torch.int32)
    if layer._is_one_operator:
        for weights in {torch.float32, x.dtype}:
            Experts.forward(layer, x, ids, ids.to(weights))
        return
    # Between these steps the layer indexes by the results, which a rehearsal does not write.
    model_dtype, x = x.dtype, x.to(first.x_dtype) if x.dtype is torch.float32 else x
    _, offsets = moe_sort(ids, layer.num_experts)
    x_format, is_own = first.x_format(layer.activations, rows), callable(layer.activation)
    options: Any = {"out_dtype": model_dtype} if is_own else {"out_dtype": x.dtype, "activation": layer.activation}
    grouped_linear(x if x_format is None else quantize(x, x_format), layer.w1, offsets, layer.bias1, **options)
    out_dtype = torch.float32 if layer.norm is None else model_dtype
    grouped_linear(x.new_empty(rows, layer.w2.shape[2]), layer.w2, offsets, layer.bias2, out_dtype=out_dtype)
