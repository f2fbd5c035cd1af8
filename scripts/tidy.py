"""Runs clang-tidy over the files that a build folder compiles, several of them in each run.

Most of a run goes into the headers, so files with the same flags are joined (see unity.py). If a unit has a finding,
its files are checked one by one, and only that verdict counts.

    tidy.py BUILD_FOLDER JOBS CLANG_TIDY [FLAG]...
"""

import json
import os
import random
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from unity import ROOT, File, groups_of, unit_for

FOLDERS = ["src", "tests", "bench", "examples"]


class Job(NamedTuple):
    flags: tuple[str, ...]
    files: list[File]


def flags_by_file(build: Path) -> dict[Path, tuple[str, ...]]:
    flags: dict[Path, tuple[str, ...]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        first_flag = next(index for index, word in enumerate(words) if word.startswith("-"))
        flags[Path(entry["file"]).resolve()] = tuple(words[first_flag : words.index("-o")])
    return flags


def has_idle_using(file: File) -> bool:
    """In a unit, another file's use of the same name would hide that from misc-unused-using-decls."""
    names = re.findall(r"^\s*(?:using [\w:]+::(\w+);|namespace (\w+) =)", file.code, re.MULTILINE)
    return any(len(re.findall(rf"\b{used or alias}\b", file.code)) == 1 for used, alias in names)


def jobs_for(build: Path) -> list[Job]:
    flags = flags_by_file(build)
    paths = sorted(path.resolve() for folder in FOLDERS for path in (ROOT / folder).rglob("*.cpp"))
    # An earlier file can hide a later one's missing #include, so each commit has another order.
    random.Random(int(os.environ.get("KACHEL_TEST_SEED") or 0)).shuffle(paths)
    alike = defaultdict(list)
    for path in paths:
        if path not in flags:
            print(f"Skipped {path.relative_to(ROOT)}: it is not built on this machine.")
            continue
        file = File(path)
        file.stays_alone |= has_idle_using(file)
        alike[flags[path]].append(file)
    jobs = [Job(common, group) for common, files in alike.items() for group in groups_of(files)]
    # The largest come first, so that none of them is left to run alone at the end.
    return sorted(jobs, key=lambda job: -sum(len(file.code) for file in job.files))


def findings_of(tidy: list[str], job: Job, unit: Path) -> list[str]:
    def output_if_failed(path: Path) -> list[str]:
        run = subprocess.run([*tidy, path, "--", *job.flags], capture_output=True, text=True, check=False)
        return [run.stdout + run.stderr] if run.returncode != 0 else []

    if len(job.files) > 1 and not output_if_failed(unit_for(job.files, unit)):
        return []
    findings = [finding for file in job.files for finding in output_if_failed(file.path)]
    if len(job.files) > 1 and not findings:
        print(f"{unit} fails only as a unit, which costs time.")
    return findings


def main(build: Path, workers: int, tidy: list[str]) -> bool:
    jobs = jobs_for(build)
    units = [build.resolve() / "units" / f"unit_{number}.cpp" for number in range(len(jobs))]
    with ThreadPoolExecutor(workers) as pool:
        findings = [each for found in pool.map(findings_of, [tidy] * len(jobs), jobs, units) for each in found]
    sys.stdout.writelines(findings)
    return not findings


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
