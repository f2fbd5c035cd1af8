"""Reads quantised checkpoints, and reads and writes Kachel's own files."""

import os
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .._call import outside_graphs
from .._devices import parse_device
from .._frameworks import NUMPY
from .._plain import Array
from .._weight import PackedWeight, not_packed
from . import _limits, _stored
from ._checkpoint import Checkpoint


@outside_graphs
def load(path: str | os.PathLike[str], device: object = "cpu") -> dict[str, PackedWeight]:
    """Packs every quantised layer of a checkpoint, one at a time and with exactly its stored codes and scales.

    Args:
        path: a safetensors file, an index of shards, or a folder with either. Kachel's own files, GPTQ, AWQ,
            compressed-tensors, ModelOpt, auto-round, Quark, fp8, MXFP8 and MXFP4 are understood.
        device: where to pack: "cpu", "cuda", "cuda:N" or a framework's object for one of them.

    Returns:
        The weights by the names of their layers. Biases and other tensors are left in the files.
    """
    index = parse_device(device, NUMPY.current_gpu)
    layers = Checkpoint(path).layers
    for scales in filter(None, (layer.input_scales for layer in layers.values())):
        raise scales.error("scales its layer's input, which a packed weight cannot do: use kachel.nn.load")
    return {name: layer.pack(NUMPY, index) for name, layer in layers.items()}


@outside_graphs
def save(path: str | os.PathLike[str], weights: Mapping[str, PackedWeight]) -> None:
    """Writes packed weights, by name, as plain codes and scales into one safetensors file.

    The file appears whole or not at all. If saving fails, an older file of that name is still there.
    """
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    if not isinstance(weights, Mapping):
        raise TypeError(f"weights is of type {type(weights).__name__}: pass a dict of names and packed weights")
    for name, w in weights.items():
        if not isinstance(name, str) or not name:
            raise ValueError(f"weights has the key {name!r}: use a layer's name, as a string that is not empty")
        if not isinstance(w, PackedWeight):
            raise not_packed(f"weights[{name!r}]", w)
    file = Path(path).resolve()  # a link stays a link
    if not file.parent.is_dir():
        raise FileNotFoundError(f"{path}: there is no folder {file.parent}. Make it first")
    if file.exists() and not file.is_file():
        raise ValueError(f"{path} is not a regular file: give a name such as {Path(path, 'model.safetensors')}")
    tensors: dict[str, Array] = {}
    version, unheld = 1, {}
    for name, w in weights.items():
        plain = w._plain()
        parts = _stored.encode(plain)
        tensors |= {f"{name}.{part}": array for part, array in parts.items()}
        unheld[name] = _stored.unheld(plain.format, w.shape, {part: array.shape for part, array in parts.items()})
        version = max(version, _stored.version_for(plain))
    _limits.check_unheld(str(path), unheld)
    with tempfile.TemporaryDirectory(prefix=".kachel-", dir=file.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        # The library makes its file private. This is the old file's mode, or what the umask gives a new one.
        mode = stat.S_IMODE((file if file.exists() else draft).stat().st_mode)
        try:
            save_file(tensors, draft, {_stored.VERSION_KEY: str(version)})
        except SafetensorError as error:
            raise OSError(f"{path} cannot be written: {error}") from error
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        draft.replace(file)
