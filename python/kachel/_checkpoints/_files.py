"""Finds a checkpoint's safetensors files, and the tensors in them."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from ._tensor import Tensor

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
    try:
        # Given bytes, it allows for a byte-order mark and UTF-16.
        content = json.loads(file.read_bytes(), parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} holds a {type(content).__name__}, and must hold an object in braces")
    return content


def find_entry(path: Path) -> Path:
    """The index of the shards, or the only file."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist: give a safetensors file, or a model's folder on this machine")
    if path.suffix.lower() in _PICKLES:
        raise ValueError(f"{path} is named like a pickle. {_NO_PICKLES}")
    if not path.is_dir():
        return path
    for pattern in ("model.safetensors.index.json", "model.safetensors", "*.safetensors.index.json", "*.safetensors"):
        found = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(file.name for file in found)
            raise ValueError(f"{path} has {names} and no model.safetensors.index.json: add that, or name one file")
    if pickles := sorted(file.name for file in path.iterdir() if file.suffix.lower() in _PICKLES):
        raise ValueError(f"{path} has {pickles[0]} and no safetensors file. {_NO_PICKLES}")
    raise FileNotFoundError(f"{path} has no safetensors file")


def open_tensors(entry: Path) -> tuple[dict[str, Tensor], dict[Path, dict[str, str]]]:
    """The tensors by name, and each file's metadata."""
    homes = _read_index(entry) if entry.suffix.lower() == ".json" else None
    tensors: dict[str, Tensor] = {}
    metadata: dict[Path, dict[str, str]] = {}
    for file in [entry] if homes is None else dict.fromkeys(homes.values()):
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing, and {entry.name} lists it as a shard")
        in_file, metadata[file] = _open_file(file)
        tensors |= {name: tensor for name, tensor in in_file.items() if (homes or {}).get(name, file) == file}
    for name, file in (homes or {}).items():
        if name not in tensors:
            raise ValueError(f"{file} lacks the tensor {name}, which {entry.name} says it has")
    return tensors, metadata


def _read_index(index: Path) -> dict[str, Path]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise ValueError(f"{index} has no weight_map of tensors' and files' names: give the model's folder")
    files = {file: index.parent / file for file in weight_map.values()}
    for file in map(PurePosixPath, files):
        if file.is_absolute() or ".." in file.parts:
            raise ValueError(f"{index} lists the shard {file}, which is outside its folder: move it there")
    return {name: files[file] for name, file in weight_map.items()}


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
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data = stream.tell()

    def tensor(name: str, entry: dict[str, Any]) -> Tensor:
        dtype = _DTYPES.get(entry["dtype"], f"{entry['dtype']} of safetensors")
        return Tensor.in_file(name, file, dtype, entry["shape"], data + entry["data_offsets"][0])

    return {name: tensor(name, header[name]) for name in names}, metadata
