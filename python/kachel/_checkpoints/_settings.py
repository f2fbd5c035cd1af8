"""How a checkpoint says that it is quantised."""

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from .._pack_arguments import ALL
from . import _limits
from ._files import read_json

# Files beside config.json, and the method that each implies if it names none.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


class Settings:
    """A JSON object. What is null counts as left out. Each method raises ValueError for a value of another kind."""

    def __init__(self, origin: str, values: Mapping[str, Any]) -> None:
        self.origin = origin
        self.values = {key: value for key, value in values.items() if value is not None}

    def error(self, key: str, fix: str) -> ValueError:
        found = f"is {json.dumps(self.values[key])[:200]}" if key in self.values else "is missing"
        return ValueError(f"{self.origin}: {key} {found}. {fix}")

    def first_of(self, *spellings: str) -> str:
        return next((key for key in spellings if key in self.values), spellings[0])

    def choice(self, key: str, supported: Collection[Any], default: Any = None) -> Any:
        """A word matches in any letter case."""
        value = self.values.get(key, default)
        value = value.strip().lower() if isinstance(value, str) else value
        for each in supported:
            if each == value and isinstance(each, bool) == isinstance(value, bool):
                return each
        raise self.error(key, f"Kachel supports {', '.join(map(json.dumps, supported))}")

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.choice(key, (True, False), default))

    def group_size(self, key: str) -> int:
        size = self.values.get(key)
        if type(size) is not int or not (_is_side(size) or size == ALL):
            raise self.error(key, "It must be a positive integer below 2^31, or -1 for whole rows")
        return size

    def block(self, key: str) -> tuple[int, int]:
        sides = self.values.get(key)
        if not isinstance(sides, list) or len(sides) != 2 or not all(map(_is_side, sides)):
            raise self.error(key, "It must be a list of two positive integers below 2^31")
        return sides[0], sides[1]

    def section(self, key: str) -> "Settings":
        values = self.values.get(key, {})
        if not isinstance(values, dict):
            raise self.error(key, "It must be an object in braces")
        return Settings(self.origin, values)

    def variants(self, overrides: Iterable["Settings"], *keys: str) -> list["Settings"]:
        """These settings, and then each that an override makes of them, if that is new in one of the keys."""
        distinct: dict[str, Settings] = {}
        for override in (self, *overrides):
            identity = json.dumps([override.values.get(key, self.values.get(key)) for key in keys])
            if identity not in distinct:
                distinct[identity] = Settings(self.origin, self.values | override.values)
            if len(distinct) > _limits.VARIANTS:
                raise ValueError(f"{self.origin}: its layers have more than {_limits.VARIANTS} different settings")
        return list(distinct.values())

    def sections(self, key: str) -> dict[str, "Settings"]:
        """Of an object whose values are all objects."""
        holder = self.section(key)
        return {name: holder.section(name) for name in holder.values}

    def refuse(self, key: str, what: str) -> None:
        if self.values.get(key):
            raise self.error(key, f"Kachel does not support {what}")


def _is_side(value: object) -> bool:
    return type(value) is int and 0 < value <= _limits.SIDE


def find_settings(folder: Path) -> Settings | None:
    """config.json has the last word, but a tool's own file may know more, such as a GPTQ checkpoint's version."""
    main = _in_model_config(folder / "config.json")
    for name, method in _OWN_FILES.items():
        if not (file := folder / name).is_file():
            continue
        own = Settings(str(file), read_json(file))
        own = own.section("quantization") if "quantization" in own.values else own
        values = {"quant_method": method} | own.values
        if main is None:
            return Settings(own.origin, values)
        if _word(main.values.get("quant_method", method)) == _word(values["quant_method"]):
            _refuse_contradiction(main, own)
            return Settings(f"{main.origin} with {name}", values | main.values)
    return main


def _in_model_config(file: Path) -> Settings | None:
    if not file.is_file():
        return None
    model = Settings(str(file), read_json(file))
    for holder in (model, model.section("text_config")):
        key = holder.first_of("quantization_config", "compression_config")
        if key in holder.values:
            return holder.section(key)
    return None


def _word(value: object) -> str:
    return str(value).strip().lower()


def _refuse_contradiction(main: Settings, own: Settings) -> None:
    """Only of the settings that the tensors' shapes cannot confirm, which are those of GPTQ's zero points."""
    for spellings in (("checkpoint_format", "format"), ("sym",)):
        key = main.first_of(*spellings)
        first, second = main.values.get(key), own.values.get(own.first_of(*spellings))
        if first is not None and second is not None and _word(first) != _word(second):
            raise main.error(
                key,
                f"{own.origin} says {json.dumps(second)[:200]}, and the tensors do not show which is right: "
                "get both files anew from the checkpoint's source",
            )
