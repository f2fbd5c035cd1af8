"""Checks that includes point one way. It prints each one that does not, and then exits with 1."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# A folder may include itself, and the folders of any earlier row.
DEVICE_LAYERS = [["core"], ["sim"], ["arch"], ["tile"], ["pipeline"], ["gemm"], ["ops"], ["host"]]
HOST_LAYERS = [["base"], ["gpu"], ["sim"], ["runtime"], ["op"], ["ops"], ["cli", "python"]]

# The folders of include/kachel that the lower host layers may include. The others may include all of them.
DEVICE_FOLDERS_FOR = {
    "base": {"host"},
    "gpu": {"core", "host"},
    "sim": {"core", "sim", "host"},
    "runtime": {"core", "host"},
    "op": {"core", "host"},
}

# A packed weight's order is made for the GEMM, and the others are views or switches of it. No other family in src/ops
# may stand on that.
FAMILIES_ON_THE_GEMM = {"gemm", "weight", "conv", "decoder", "moe"}

INCLUDE = re.compile(r'^\s*#\s*include\s*(?:"([^"]+)"|<(kachel/[^>]+)>)')


def row_of(folder: str, layers: list[list[str]]) -> int:
    for row, folders in enumerate(layers):
        if folder in folders:
            return row
    raise LookupError(f"the folder {folder} has no place among the layers in scripts/check_layers.py")


def is_below(folder: str, including: str, layers: list[list[str]]) -> bool:
    return row_of(folder, layers) < row_of(including, layers) or folder == including


def device_folder(header: PurePosixPath) -> str:
    """kachel/kachel.hpp gathers the host's headers, and counts as one."""
    return header.parts[1] if len(header.parts) > 2 else "host"


def may_include(file: PurePosixPath, header: PurePosixPath) -> bool:
    """`file` is relative to the checkout, and `header` is as the #include has it."""
    is_public = header.parts[0] == "kachel"
    if file.parts[0] == "include":
        return is_public and is_below(device_folder(header), device_folder(file.relative_to("include")), DEVICE_LAYERS)
    layer = file.parts[1]
    if is_public:
        return layer not in DEVICE_FOLDERS_FOR or device_folder(header) in DEVICE_FOLDERS_FOR[layer]
    if layer == "ops" and len(file.parts) > 3 and header.parts[:2] == ("ops", "gemm"):
        return file.parts[2] in FAMILIES_ON_THE_GEMM
    return is_below(header.parts[0], layer, HOST_LAYERS)


def includes_in(path: Path) -> Iterator[tuple[int, PurePosixPath]]:
    """A raw string holds a kernel's source, whose includes are not the file's."""
    text = re.sub(r'R"(\w*)\(.*?\)\1"', lambda raw: "\n" * raw[0].count("\n"), path.read_text(), flags=re.DOTALL)
    for number, line in enumerate(text.splitlines(), 1):
        if found := INCLUDE.match(line):
            yield number, PurePosixPath(found[1] or found[2])


def findings(root: Path) -> Iterator[str]:
    for path in sorted([*root.glob("include/kachel/**/*.hpp"), *root.glob("src/**/*.[ch]pp")]):
        file = PurePosixPath(path.relative_to(root))
        for number, header in includes_in(path):
            try:
                if ".." in header.parts or not may_include(file, header):
                    yield f"{file}:{number}: {header} is not in a layer below this file's"
            except LookupError as unknown:
                yield f"{file}:{number}: {unknown}"


if __name__ == "__main__":
    found = list(findings(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]))
    print(*found, sep="\n", end="\n" if found else "")
    sys.exit(bool(found))
