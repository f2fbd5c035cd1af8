"""The text around a user's kernel, and the messages that point into it.

Only the source is code. A name must be an identifier, a constant is written anew from its value, and a file's path
never reaches the compiler.
"""

import itertools
import math
import re
from collections.abc import Mapping
from numbers import Integral, Real

import numpy as np

from . import _native
from ._dtypes import parse_dtype
from ._kernel_members import IDENTIFIER, member_names

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
# The compiler takes this for the source's file. The checker leaves out the folder.
_LABEL = "<source>"
_PATH = _native.debug_build_folder + _LABEL
_MEMBERS_LABEL = "<members>"
_ADVICE = (
    "write the members of Arguments out, with no macro, #if or base class, and if a template chooses among several "
    "Arguments, name the right one in the class"
)
_PLACE = re.compile(rf"{_LABEL}[:(](\d+)|line (\d+) of {_LABEL}")


class KernelSource:
    """A class in a source, with its constants. `path` is what messages call the source."""

    def __init__(self, source: str, path: str | None, name: str, constants: Mapping[str, object]) -> None:
        code = _COMMENT_OR_STRING.sub(lambda found: found[0] if found[0][0] == '"' else " ", source)
        _check_includes(code)
        if not isinstance(name, str) or not re.fullmatch(rf"{IDENTIFIER}(::{IDENTIFIER})*", name):
            raise ValueError(f"name is {name!r}: give a class's name, and pass its constants as keywords")
        if not _mentions(code, name.split("::")[-1]):
            raise ValueError(f"name is {name!r}, which the source lacks: give its text, or a pathlib.Path for a file")
        self.symbol = "kachel_" + name.replace("::", "_")
        self.members = member_names(code, name)
        definitions = "".join(_definition(code, *constant) for constant in sorted(constants.items()))
        self.text = f'#include "kachel/core/declaration.hpp"\n{definitions}#line 1 "{_PATH}"\n{source}\n\n' + _export(
            name, self.symbol, self.members
        )
        self._lines = source.split("\n")
        self._path = _LABEL if path is None else path

    def explain_finding(self, message: str) -> str:
        """Adds the text of each of the author's lines that the finding names first."""
        numbers = [int(found[1]) for line in message.split("\n") if (found := _PLACE.search(line))]
        return (message + "".join(self._quote(number) for number in dict.fromkeys(numbers))).replace(_LABEL, self._path)

    def explain_compile_error(self, message: str) -> str:
        """Puts the cause and the author's line ahead of the compiler's log."""
        log = message.replace(_PATH, _LABEL)
        error = re.search(r"^.*?(?:error(?: #[\w-]+)?|fatal) *: (?:.*'error' attribute: )?(.*)$", log, re.MULTILINE)
        if error is None:
            return log
        # A constant that a layout refuses fails at a call of refuse(), whose argument is the reason.
        reason = re.search(r'refuse\((?:\(+const char\*\))?"([^"]+)"', log)
        own = _PLACE.search(error[0]) or _PLACE.search(re.sub(r".*(included from|  from |warning).*", "", log))
        number = 0 if own is None else int(own[1] or own[2])
        place = f"{_LABEL}:{number}: " if number else ""
        cause = (reason or error)[1]
        if _MEMBERS_LABEL in error[0]:
            cause += f" ({_ADVICE})"
        return f"{place}{cause}{self._quote(number)}\n{log}".replace(_LABEL, self._path)

    def _quote(self, number: int) -> str:
        return f"\n{number:6} | {self._lines[number - 1].strip()}" if 0 < number <= len(self._lines) else ""


def _mentions(code: str, identifier: str) -> bool:
    return re.search(rf"\b{identifier}\b", code) is not None


def _check_includes(code: str) -> None:
    """The cache would not see a change to any other header, and NVRTC has no standard ones."""
    for header in re.findall(r"^\s*#\s*include\b\s*(.*)", code, re.MULTILINE):
        if not re.match(r'["<]kachel/(?!host/|kachel\.hpp)', header):
            raise ValueError(f"the source includes {header.strip()}: it can include only Kachel's device headers")


def _definition(code: str, name: str, value: object) -> str:
    if not re.fullmatch(IDENTIFIER, name) or not _mentions(code, name):
        raise ValueError(f"the source has no use for the constant {name!r}: spell it as the source does")
    return f"inline constexpr auto {name} = {_literal(name, value)};\n"


def _literal(name: str, value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, Integral):
        if abs(int(value)) >= 2**63:
            raise ValueError(f"{name} is {value!r}: use an integer that has at most 64 bits")
        return str(int(value))
    if isinstance(value, Real):
        if not math.isfinite(value) or abs(float(value)) > float(np.finfo(np.float32).max):
            raise ValueError(f"{name} is {value!r}: use a number that is finite in float32")
        return float(np.float32(float(value))).hex() + "F"
    return f"kachel::Type::{parse_dtype(name, value).name}"


def _order_check(name: str, members: list[str]) -> str:
    """Another struct's members may have the same names, and a call by position would then exchange its arrays."""
    offsets = [f"KACHEL_OFFSET_OF(KachelArguments, {member})" for member in members]
    rises = " && ".join(f"{first} < {second}" for first, second in itertools.pairwise(offsets)) or "true"
    cause = f"the members ({', '.join(members)}) were read from another struct, as {name}::Arguments has another order"
    return f'constexpr bool kachel_is_in_order = {rises};\nstatic_assert(kachel_is_in_order, "{cause}");'


def _export(name: str, symbol: str, members: list[str]) -> str:
    """The structured binding compiles only if the list has every member."""
    declared = ",".join(
        f"\n    ::kachel::detail::declared_at<decltype(KachelArguments::{member})>"
        f"(KACHEL_OFFSET_OF(KachelArguments, {member}))"
        for member in members
    )
    binding = f"[[maybe_unused]] const auto& [{', '.join(members)}] = kachel_all;" if members else ""
    return f"""#line 1 "kachel.kernel"
#include "kachel/arch/arch.hpp"
using KachelClass = {name};
using KachelArguments = KachelClass::Arguments;
#line 1 "{_MEMBERS_LABEL}"
inline void kachel_confirm_members(const KachelArguments& kachel_all) {{ {binding} }}
{_order_check(name, members)}
#line 1 "kachel.kernel"
KACHEL_KEPT_CONSTANT auto kachel_declaration = ::kachel::detail::declaration_of<KachelClass>({declared});
KACHEL_EXPORT_KERNEL({symbol}, KachelClass)
"""
