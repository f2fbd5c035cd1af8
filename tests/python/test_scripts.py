"""The checks and helpers in scripts/, on small trees of their own."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


def script(name):
    spec = importlib.util.spec_from_file_location(name, SCRIPTS / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("file", "header", "allowed"),
    [
        ("include/kachel/gemm/a.hpp", "kachel/pipeline/b.hpp", True),
        ("include/kachel/pipeline/a.hpp", "kachel/gemm/b.hpp", False),
        ("include/kachel/sim/a.hpp", "kachel/tile/b.hpp", False),
        ("include/kachel/ops/row/a.hpp", "kachel/kachel.hpp", False),
        ("include/kachel/host/a.hpp", "base/files.hpp", False),
        ("include/kachel/core/a.hpp", "kachel/core/../tile/b.hpp", False),
        ("src/runtime/a.cpp", "sim/b.hpp", True),
        ("src/sim/check/a.cpp", "runtime/b.hpp", False),
        ("src/op/a.cpp", "kachel/gemm/b.hpp", False),
        ("src/cli/a.cpp", "python/b.hpp", False),
        ("src/ops/weight/a.cpp", "ops/gemm/b.hpp", True),
        ("src/ops/row/a.cpp", "ops/gemm/b.hpp", False),
        ("src/new/a.cpp", "base/b.hpp", False),
    ],
)
def test_includes_point_one_way(tmp_path, file, header, allowed):
    write(tmp_path / file, f'auto kernel = R"(\n#include "python/b.hpp"\n)";\n#include "{header}"\n')
    findings = list(script("check_layers").findings(tmp_path))
    assert [finding.partition(": ")[0] for finding in findings] == ([] if allowed else [f"{file}:4"])


def test_files_keep_their_meaning_in_a_unit(tmp_path):
    unity = script("unity")
    unity.ROOT = tmp_path.resolve()

    def source(name, local, public=""):
        text = f"namespace k {{\nnamespace {{\n{local}\n}}  // namespace\n{public}}}  // namespace k\n"
        return write(tmp_path / "src" / f"{name}.cpp", text)

    paths = [
        source("a", "constexpr int f(int) { return 1; }", "int a() { return f(0); }\n"),
        source("b", "constexpr int f(long) { return 2; }", "int b() { static_assert(f(0) == 2); return 0; }\n"),
        source("c", "constexpr int g() { return 3; }", "int c() { return g(); }\n"),
        source("d", "constexpr int kValue = 4;\nstatic_assert(kValue == 4 && __LINE__ == 4);"),
        source("e", "constexpr int kValue = 5;\nstatic_assert(kValue == 5);"),
        source("m", "#define g 6"),
    ]
    groups = unity.groups_of(map(unity.File, paths))
    assert ["".join(file.path.stem for file in group) for group in groups] == ["acde", "b", "m"]
    subprocess.run(["c++", "-fsyntax-only", unity.unit_for(groups[0], tmp_path / "unit.cpp")], check=True)
