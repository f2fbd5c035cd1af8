"""Reads the names in a kernel's Arguments from its source, since C++ cannot list a struct's members.

This is no parser of C++, and may err. So the compiler confirms the names, their number and their order.
"""

import re

IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"

_NAME = rf"(?:::\s*)?{IDENTIFIER}(?:\s*::\s*{IDENTIFIER})*"
_LITERAL_OR_DIRECTIVE = re.compile(r"""^[ \t]*#[ \t]*(?:include|pragma).*|"(?:\\.|[^"\\\n])*"|'\\?.'""", re.MULTILINE)
_BRACKETS = [re.compile(pattern) for pattern in (r"\([^()]*\)", r"\[[^\[\]]*\]", r"<[^<>;]*>")]
_WORDS_BEFORE_A_NAME = re.compile(r"\b(?:public|protected|private)\b(?:\s*:)?|\b(?:typename|template|alignas|final)\b")
# These match an outline, in which @7 stands for the braces of the block with that number.
_CLASS = re.compile(rf"\b(?:struct|class)\s+({_NAME})\s*(?::([^;@]*))?@(\d+)")
_NAMESPACE = re.compile(rf"\bnamespace\s*({_NAME})?\s*@(\d+)")
_ALIAS = re.compile(rf"\b(?:using|namespace)\s+(?P<name>{IDENTIFIER})\s*=\s*(?P<target>{_NAME})")
_TYPEDEF = re.compile(rf"\btypedef\s+(?P<target>{_NAME})\s+(?P<name>{IDENTIFIER})\s*;")
_USING = re.compile(rf"\busing\s+(?P<target>(?:{_NAME})?\s*::\s*(?P<name>{IDENTIFIER}))\s*;")
_DIRECTIVE = re.compile(rf"\busing\s+namespace\s+({_NAME})")

_Path = tuple[str, ...]


def member_names(code: str, name: str) -> list[str]:
    """`code` has no comments, and `name` is a class or an alias, with its namespaces."""
    body = _Scopes(_LITERAL_OR_DIRECTIVE.sub(" ", code)).arguments_of(name)
    if body is None:
        raise ValueError(f"the source declares no Arguments for {name}: add struct Arguments {{ ... }}; to the class")
    names = []
    for statement in _outline(body)[0].split(";")[:-1]:
        if not re.match(r"\s*(static|static_assert|using|typedef)\b", statement):
            for declarator in statement.split(","):
                names += re.findall(IDENTIFIER, declarator.split("=")[0])[-1:]
    return names


def _outline(code: str) -> tuple[str, list[str]]:
    """Gives the code without all that stands in brackets, and the text in each of its outermost braces."""
    outline, depth = "", 0
    blocks: list[str] = []
    for piece in re.split(r"([{}])", code):
        depth -= piece == "}" and depth > 0
        if depth:
            blocks[-1] += piece
        elif piece == "{":
            outline += f" @{len(blocks)} "
            blocks.append("")
        elif piece != "}":
            outline += piece
        depth += piece == "{"
    for pattern in _BRACKETS:
        count = 1
        while count:
            outline, count = pattern.subn(" ", outline)
    return _WORDS_BEFORE_A_NAME.sub(" ", outline), blocks


def _parts(name: str) -> _Path:
    return tuple(re.findall(IDENTIFIER, name))


class _Scopes:
    """A source's namespaces, classes and aliases, by their full names. Template arguments play no part."""

    def __init__(self, code: str) -> None:
        self._bodies: dict[_Path, str] = {}
        self._aliases: dict[_Path, str] = {}
        # A class inherits from its bases, and a namespace from those that it uses.
        self._inherited: dict[_Path, list[str]] = {}
        self._found: dict[tuple[_Path, str], _Path | None] = {}
        self._read((), code, [])

    def arguments_of(self, name: str) -> str | None:
        """Where a template's parameter or a macro hides the way, the last Arguments up to the class is the guess."""
        path = self._find((), f"{name}::Arguments")
        if path not in self._bodies:
            paths, own = list(self._inherited), self._find((), name)
            before = paths[: paths.index(own)] if own in paths else []
            guesses = (self._member(each, "Arguments") for each in reversed(paths + before))
            path = next((each for each in guesses if each in self._bodies), None)
        return None if path is None else self._bodies[path]

    def _read(self, scope: _Path, code: str, bases: list[str]) -> None:
        outline, blocks = _outline(code)
        self._inherited.setdefault(scope, []).extend(bases + _DIRECTIVE.findall(outline))
        for pattern in (_ALIAS, _TYPEDEF, _USING):
            for alias in pattern.finditer(outline):
                self._aliases.setdefault((*scope, alias["name"]), alias["target"])
        for name, block in _NAMESPACE.findall(outline):
            self._read(scope + _parts(name), blocks[int(block)], [])
        for name, heading, block in _CLASS.findall(outline):
            self._bodies.setdefault(scope + _parts(name), blocks[int(block)])
            self._read(scope + _parts(name), blocks[int(block)], re.findall(_NAME, heading))

    def _find(self, scope: _Path, name: str) -> _Path | None:
        """What a name means in a scope. Its first part is sought from there outwards."""
        first, *rest = _parts(name)
        depths = [0] if name.lstrip().startswith("::") else range(len(scope), -1, -1)
        path = next(filter(None, (self._member(scope[:depth], first) for depth in depths)), None)
        for part in rest:
            path = path and self._member(path, part)
        return path

    def _member(self, scope: _Path, name: str) -> _Path | None:
        if (scope, name) not in self._found:
            self._found[scope, name] = None  # This ends a search that leads back to itself.
            self._found[scope, name] = self._search(scope, name)
        return self._found[scope, name]

    def _search(self, scope: _Path, name: str) -> _Path | None:
        path = (*scope, name)
        if any(each[: len(path)] == path for each in self._inherited):
            return path
        if path in self._aliases:
            return self._find(scope, self._aliases[path])
        around = scope[:-1] if scope in self._bodies else scope
        others = filter(None, (self._find(around, each) for each in self._inherited.get(scope, [])))
        return next(filter(None, (self._member(other, name) for other in others)), None)
