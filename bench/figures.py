"""Takes the figures, and rewrites the tables and pictures of the README and the docs.

A page marks a table with the lines <!-- figures: NAME --> and <!-- end -->, and tables.py says where each comes from.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

from tables import RUNS, TABLES

BENCH = Path(__file__).resolve().parent
MARKED = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def measure(run: str, options: argparse.Namespace) -> str | None:
    """Returns what the script prints, or None if it fails, as it does on a wrong result."""
    script, *arguments = RUNS[run].split()
    if run == "linear" and options.floor.exists():
        arguments += ["--floor", str(options.floor)]
    if options.seed is not None and (
        script in ("table.py", "attention.py", "moe.py", "conv.py") or "--random" in arguments
    ):
        arguments += ["--seed", str(options.seed)]
    print(f"$ python bench/{script} {' '.join(arguments)}", flush=True)
    done = subprocess.run([sys.executable, BENCH / script, *arguments], stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout, flush=True)
    return done.stdout if done.returncode == 0 else None


def measure_all(runs: list[str], options: argparse.Namespace) -> dict[str, str]:
    outputs = {}
    for run in runs:
        if (output := measure(run, options)) is None:
            continue
        outputs[run] = output
        if options.save:
            # Each is saved at once, so that an interrupted command keeps what it has finished.
            earlier = json.loads(options.save.read_text()) if options.save.exists() else {}
            options.save.write_text(json.dumps(earlier | {run: output}, indent=1) + "\n")
    return outputs


def rewritten(page: str, texts: dict[str, str]) -> str:
    return MARKED.sub(lambda old: f"{old[1]}{texts[old[2]]}\n{old[3]}" if old[2] in texts else old[0], page)


def rewrite(outputs: dict[str, str], root: Path) -> None:
    """All the tables of a run change together, so that they agree."""
    texts = {name: table.text(outputs[table.run]) for name, table in TABLES.items() if table.run in outputs}
    if "linear" in texts:
        import plot  # Only this needs matplotlib.

        plot.draw_pictures(texts["linear"], root / "docs" / "pictures")
    for path in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        page = path.read_text(encoding="utf-8")
        if (new := rewritten(page, texts)) != page:
            path.write_text(new, encoding="utf-8")
            print(f"Rewrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}. The default is all")
    parser.add_argument("--save", type=Path, metavar="FILE", help="adds the results to this file, and changes no page")
    parser.add_argument("--load", type=Path, metavar="FILE", help="rewrites from saved results, and measures nothing")
    parser.add_argument("--seed", type=int, help="for the tables of random calls. The default is a new one")
    parser.add_argument("--floor", type=Path, default=BENCH.parent / "build/bench/libkachel_read_once.so")
    parser.add_argument("--root", type=Path, default=BENCH.parent, help="the folder that has the README and docs/")
    options = parser.parse_args()
    if unknown := [name for name in options.tables if name not in TABLES]:
        parser.error(f"there is no table {unknown[0]!r}: use one of {', '.join(TABLES)}")
    if options.save and options.load:
        parser.error("--save measures and --load does not: give one of them")
    runs = list(dict.fromkeys(TABLES[name].run for name in options.tables or TABLES))
    if options.load:
        outputs = {run: output for run, output in json.loads(options.load.read_text()).items() if run in runs}
        runs = runs if options.tables else list(outputs)
    else:
        outputs = measure_all(runs, options)
    if not options.save:
        rewrite(outputs, options.root)
    if missing := [run for run in runs if run not in outputs]:
        raise SystemExit(f"There are no new figures for {', '.join(missing)}, whose tables stay as they were")


if __name__ == "__main__":
    main()
