"""Finds a checkpoint's safetensors files, and the tensors in them."""

import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from . import _limits
from ._tensor import Tensor

_LENGTH_BYTES = 8
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_NO_PICKLES = "Kachel never unpickles, which could run code: convert it to safetensors"
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def _number(text: str) -> float | int:
    """JSON does not tell 128.0 from 128."""
    number = float(text)
    return int(number) if number.is_integer() else number


def read_json(file: Path) -> dict[str, Any]:
    if (size := file.stat().st_size) > _limits.JSON_BYTES:
        raise ValueError(f"{file} has {size} bytes, and the limit for a JSON file is {_limits.JSON_BYTES}")
    with file.open("rb") as stream:
        text = stream.read(size)
    try:
        # Given bytes, it allows for a byte-order mark and UTF-16.
        content = json.loads(text, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} holds a {type(content).__name__}, and must hold an object in braces")
    return content


def find_entry(path: Path) -> Path:
    """The index of the shards, or the only file."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist: give a safetensors file, or a model's folder on this machine")
    entry = _find_in_folder(path) if path.is_dir() else path
    if not entry.is_file():
        raise ValueError(f"{entry} is not a regular file: give a safetensors file, or a model's folder")
    if entry.suffix.lower() in _PICKLES and not _begins_as_safetensors(entry):
        raise ValueError(f"{entry} is named like a pickle, and is no safetensors file. {_NO_PICKLES}")
    return entry


def _find_in_folder(folder: Path) -> Path:
    files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    for found in _candidates(files):
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(
                f"{folder} has {', '.join(file.name for file in found)} and no model.safetensors.index.json: if they "
                "are shards, add the index that came with them. If each is a whole checkpoint, name one"
            )
    if pickles := [file.name for file in files if file.suffix.lower() in _PICKLES]:
        raise ValueError(f"{folder} has {pickles[0]} and no safetensors file. {_NO_PICKLES}")
    raise FileNotFoundError(f"{folder} has no safetensors file")


def _candidates(files: list[Path]) -> Iterator[list[Path]]:
    """The likeliest first. `save` takes any name, so in the end the contents decide."""
    for pattern in ("model.safetensors.index.json", "model.safetensors", "*.safetensors.index.json", "*.safetensors"):
        yield [file for file in files if file.match(pattern)]
    yield [file for file in files if file.is_file() and _begins_as_safetensors(file)]


def _begins_as_safetensors(file: Path) -> bool:
    """Such a file has its header's length, and then a brace. Text or a pickle would give a length past its end."""
    if (size := file.stat().st_size) <= _LENGTH_BYTES:
        return False
    with file.open("rb") as stream:
        return int.from_bytes(stream.read(_LENGTH_BYTES), "little") < size and stream.read(1) == b"{"


def open_tensors(entry: Path) -> tuple[dict[str, Tensor], dict[Path, dict[str, str]]]:
    """The tensors by name, and each file's metadata."""
    is_index = entry.suffix.lower() == ".json" and not _begins_as_safetensors(entry)
    homes = _read_index(entry) if is_index else {}
    tensors: dict[str, Tensor] = {}
    metadata: dict[Path, dict[str, str]] = {}
    for file in dict.fromkeys(homes.values()) if is_index else [entry]:
        in_file, metadata[file] = _open_file(file)
        tensors |= {name: tensor for name, tensor in in_file.items() if homes.get(name, file) == file}
    for name, file in homes.items():
        if name not in tensors:
            raise ValueError(f"{file} lacks the tensor {name}, which {entry.name} says it has")
    _limits.check_dimensions(str(entry), {name: tensor.shape for name, tensor in tensors.items()})
    return tensors, metadata


def _read_index(index: Path) -> dict[str, Path]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise ValueError(f"{index} has no weight_map of tensors' and files' names: give the model's folder")
    # Through links one file can have any number of names, and it should be opened once.
    by_inode: dict[tuple[int, int], Path] = {}
    shards = {}
    for name in dict.fromkeys(weight_map.values()):
        status = (shard := _find_shard(index, name)).stat()
        shards[name] = by_inode.setdefault((status.st_dev, status.st_ino), shard)
    return {tensor: shards[name] for tensor, name in weight_map.items()}


def _find_shard(index: Path, name: str) -> Path:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise ValueError(f"{index} lists the shard {name}, which is outside its folder")
    if not (shard := index.parent / name).is_file():
        raise FileNotFoundError(f"{shard} is missing, and {index.name} lists it as a shard")
    return shard


def _open_file(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The library checks the file and describes it. The bytes are read past it, at the offsets that it has checked.

    That is because it gives NumPy no float8, and because the pages that it maps stay resident until it is closed.
    """
    from safetensors import SafetensorError, safe_open

    with file.open("rb") as stream:
        try:
            with safe_open(file, framework="numpy") as checked:
                names, metadata = checked.keys(), checked.metadata() or {}
        except SafetensorError as error:
            raise ValueError(f"{file} is truncated, damaged or not in the safetensors format: {error}") from error
        header = json.loads(stream.read(int.from_bytes(stream.read(_LENGTH_BYTES), "little")))
        data = stream.tell()

    def tensor(name: str, entry: dict[str, Any]) -> Tensor:
        dtype = _DTYPES.get(entry["dtype"], f"{entry['dtype']} of safetensors")
        return Tensor.in_file(name, file, dtype, entry["shape"], data + entry["data_offsets"][0])

    return {name: tensor(name, header[name]) for name in names}, metadata
