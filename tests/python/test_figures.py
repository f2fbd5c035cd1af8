"""bench/figures.py rewrites the marked tables from saved results."""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = "Before.\n\n<!-- figures: matmul -->\n{}\n<!-- end -->\n\n<!-- figures: experts -->\n| kept |\n<!-- end -->\n"
PRINTED = "A machine\n\n| M x N x K | rrr |\n| --- | --- |\n| 8 x 8 x 8 | 0.99 |\n\n"


def figures(*arguments):
    command = [sys.executable, ROOT / "bench/figures.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_saved_results_replace_only_their_own_tables(tmp_path):
    page, saved = tmp_path / "README.md", tmp_path / "taken.json"
    page.write_text(PAGE.format("| old |"))
    saved.write_text(json.dumps({"matmul": PRINTED}))
    assert figures("--load", saved, "--root", tmp_path).returncode == 0
    table = "| M x N x K | rrr |\n|---|---|\n| 8 x 8 x 8 | 0.99 |".replace("x", "\N{MULTIPLICATION SIGN}")
    assert page.read_text(encoding="utf-8") == PAGE.format(table)
    assert "no new figures for experts" in figures("experts", "--load", saved, "--root", tmp_path).stderr


def test_a_layer_gets_its_label_and_a_peer_italics(tmp_path):
    page, saved = tmp_path / "README.md", tmp_path / "taken.json"
    page.write_text("<!-- figures: humming -->\n<!-- end -->\n")
    rows = ["| fp8 | 2.00 | 1.50 |", "| cuSPARSELt | 1.00 | 1.00 |", "| Humming fp8 |  | 1.20 |"]
    head = ["| Speed-up over cuBLAS bf16, geometric mean | M=1 | M=16 |", "| --- | --- | --- |"]
    saved.write_text(json.dumps({"humming": "\n".join(head + rows)}))
    assert figures("--load", saved, "--root", tmp_path).returncode == 0
    lines = page.read_text(encoding="utf-8").replace("\N{MULTIPLICATION SIGN}", "x").splitlines()
    assert lines[3:-1] == ["| fp8 x bf16 | 2.00 | 1.50 |", "| *Humming fp8* | | 1.20 |"]


def test_every_marker_names_a_table():
    pages = "".join(path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    marked = re.findall(r"<!-- figures: ([\w-]+) -->", pages)
    assert len(marked) == pages.count("<!-- end -->") > 0
    known = re.split(r",\s*", figures("none").stderr.split("use one of ")[1].strip())
    assert set(marked) <= set(known)
