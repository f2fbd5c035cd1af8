"""Joins C++ files into larger units, so that a compiler or a linter works through their common headers only once.

A file means in its unit what it means alone, so its author need not think of the others. One that lies wholly in an
unnamed namespace, as a test does, is wrapped in a namespace of its own. Others share a unit only if neither mentions a
name that is local to the other. This relies on clang-format, which starts a namespace's declarations in the first
column.

    unity.py FOLDER FILE...    writes the units into the folder, and prints their paths as a CMake list
"""

import re
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MOST_FILES = 12

NO_CODE = re.compile(r'R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'|//[^\n]*|/\*.*?\*/', re.DOTALL)
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.DOTALL | re.MULTILINE)
EMPTY_NAMESPACE = re.compile(r"namespace [\w:]+ \{\s*\}\s*")
DECLARATION = re.compile(
    r"^(?:template <.*>\s+)?(?!template|TEST|INSTANTIATE|static_assert|namespace fs )"
    r"(?:(?:class|struct|union|enum class|enum|concept|namespace) (\w+)|[\w\[][^(={;\n]*?\b(?!void\()(\w+)\s*[(={;\[])",
    re.MULTILINE,
)
UNQUALIFIED_NAME = re.compile(r"(?<![\w.])(?<!->)(?<!std::)(?<!fmt::)(?<!ranges::)[A-Za-z_]\w*")
DIRECTIVE = re.compile(r"^#(?!include)", re.MULTILINE)
UNTRACEABLE_NAMES = re.compile(r"^(?:using namespace|using enum|static )", re.MULTILINE)


def code_of(text: str) -> str:
    return NO_CODE.sub(" ", text)


def declared_in(code: str) -> set[str]:
    return {found[1] or found[2] for found in DECLARATION.finditer(code)}


@cache
def headers_of(path: Path) -> frozenset[Path]:
    """The project's own, also those that it includes through others."""
    names = re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
    folders = [path.parent, ROOT / "src", ROOT / "include", ROOT / "tests"]
    direct = {folder / name for name in names for folder in folders if (folder / name).is_file()}
    return frozenset(direct.union(*map(headers_of, direct)))


@cache
def declared_by_header(path: Path) -> set[str]:
    return declared_in(code_of(path.read_text()))


class File:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.layer = self.path.parent.relative_to(ROOT).parts[:2]
        text = path.read_text()
        first_namespace = re.search(r"^namespace ", text, re.MULTILINE)
        start = first_namespace.start() if first_namespace else len(text)
        self.head, self.body = text[:start], text[start:]
        self.code = code_of(text)
        self.names = set(UNQUALIFIED_NAME.findall(self.code))

        unnamed = UNNAMED_NAMESPACE.findall(self.body)
        outside = code_of(self.head + UNNAMED_NAMESPACE.sub("", self.body)).replace("#include", "\n#")
        self.is_wrapped = bool(EMPTY_NAMESPACE.fullmatch(re.sub(r"#.*", "", outside).lstrip()))
        local = [] if self.is_wrapped else [*unnamed, *re.findall(r"^using .*", self.code, re.MULTILINE)]
        self.local_names = declared_in(code_of("\n".join(local)))
        leaks_names = not self.is_wrapped and UNTRACEABLE_NAMES.search(self.code)
        self.stays_alone = bool(leaks_names or DIRECTIVE.search(self.code) or "main" in declared_in(self.code))

    def disturbs(self, other: "File") -> bool:
        if self.stays_alone or self.layer != other.layer:  # Two layers' headers may give one name two meanings.
            return True
        new_headers = headers_of(other.path) - headers_of(self.path)
        return bool(self.local_names & other.names.union(*map(declared_by_header, new_headers)))

    def text_in_unit(self, number: int, included: set[str]) -> str:
        """It keeps its line numbers, and loses the #include lines that are in `included`."""
        lines = []
        for line in self.head.splitlines():
            name = line.removeprefix('#include "').removesuffix('"')
            is_beside = line.startswith("#include") and (self.path.parent / name).is_file()
            lines.append(f'#include "{self.path.parent / name}"' if is_beside else line)
        head = "".join("\n" if line in included else f"{line}\n" for line in lines)
        included.update(line for line in lines if line.startswith("#include"))
        wrapped = rf"namespace {{ namespace file_{number} {{\1}} }}"
        body = UNNAMED_NAMESPACE.sub(wrapped, self.body) if self.is_wrapped else self.body
        return f'#line 1 "{self.path}"\n{head}{body}'


def groups_of(files: Iterable[File]) -> list[list[File]]:
    groups: list[list[File]] = []
    for file in files:
        for group in groups:
            if len(group) < MOST_FILES and not any(file.disturbs(each) or each.disturbs(file) for each in group):
                group.append(file)
                break
        else:
            groups.append([file])
    return groups


def unit_for(group: list[File], path: Path) -> Path:
    """A file that is alone is its own unit. Otherwise this writes `path`, unless that has the text already."""
    if len(group) == 1:
        return group[0].path
    included: set[str] = set()
    text = "".join(file.text_in_unit(number, included) for number, file in enumerate(group))
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


if __name__ == "__main__":
    folder, *paths = map(Path, sys.argv[1:])
    groups = groups_of(map(File, paths))
    print(*(unit_for(group, folder / f"unit_{number}.cpp") for number, group in enumerate(groups)), sep=";")
