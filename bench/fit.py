"""Fits the planner's prices (src/ops/gemm/prices.hpp) to kachel_sweep's times on an H100."""

import argparse
import csv
import ctypes
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

PRICES = Path(__file__).resolve().parents[1] / "src/ops/gemm/prices.hpp"
VALUE = re.compile(r"(\.\w+ = )([0-9.e+-]+)")
# A candidate counts half if it is so much slower than the best.
NEAR = 0.12
# Two estimates that differ by this share are taken in proportion e : 1.
DOUBT = 0.01

Problem = tuple[str, str, int, int, int]  # the kind, the clusters that run at once, M, N and K


def read_times(files: list[Path]) -> dict[Problem, dict[str, list[float]]]:
    times: dict[Problem, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        for row in csv.DictReader(file.read_text().splitlines()):
            problem = row["kind"], row["clusters"], int(row["m"]), int(row["n"]), int(row["k"])
            times[problem][row["config"]].append(float(row["microseconds"]))
    return times


class Sweep:
    """A row for each candidate of each problem. All times are logarithms."""

    def __init__(self, library: Path, files: list[Path]) -> None:
        self._model = ctypes.CDLL(str(library.resolve()))
        self._model.kachel_add_row.restype = ctypes.c_bool
        times = read_times(files)
        self.problems = list(times)
        rows = [
            (index, np.log(samples).mean())
            for index, (kind, clusters, *sizes) in enumerate(self.problems)
            for config, samples in times[self.problems[index]].items()
            if self._model.kachel_add_row(kind.encode(), clusters.encode(), *sizes, config.encode())
        ]
        self.problem, self.time = (np.array(column) for column in zip(*rows, strict=True))
        self._firsts = np.flatnonzero(np.diff(self.problem, prepend=-1))
        self.loss = self.time - self._least(self.time)

    def _least(self, values: Any) -> Any:
        return np.minimum.reduceat(values, self._firsts)[self.problem]

    def _mean(self, values: Any, weights: Any) -> Any:
        return np.bincount(self.problem, values * weights) / np.bincount(self.problem, weights)

    def estimates(self, prices: Any) -> Any:
        if len(prices) != self._model.kachel_price_count():
            raise SystemExit(f"The library was built from another {PRICES.name}: build it again")
        seconds = np.empty(len(self.time))
        self._model.kachel_estimate_rows(np.ctypeslib.as_ctypes(prices), np.ctypeslib.as_ctypes(seconds))
        return np.log(1e6 * seconds)

    def regrets(self, prices: Any, doubt: float = 1e-9) -> Any:
        """For each problem, how much slower the choice is than the best."""
        estimates = self.estimates(prices)
        return self._mean(self.loss, np.exp((self._least(estimates) - estimates) / doubt))

    def residuals(self, prices: Any, fitted: Any) -> Any:
        """What matters most is the choice, then the order of the good candidates, and least the time itself."""
        estimates = self.estimates(prices)
        errors = estimates - self.time
        weights = 1 / (1 + (self.loss / NEAR) ** 2)
        offsets = self._mean(errors, weights)
        regrets = self._mean(self.loss, np.exp((self._least(estimates) - estimates) / DOUBT))
        in_order = (np.sqrt(weights) * (errors - offsets[self.problem]))[fitted[self.problem]]
        return np.concatenate([in_order, 0.5 * offsets[fitted], 1.2 * np.sqrt(regrets[fitted] + 0.005)])


def fit(sweep: Sweep, prices: Any, fitted: Any, rounds: int) -> Any:
    """Prices stay positive, and one that the times say nothing of stays as it is."""

    def residuals(change: Any) -> Any:
        return np.concatenate([sweep.residuals(prices * np.exp(change), fitted), 0.05 * change])

    return prices * np.exp(least_squares(residuals, np.zeros(len(prices)), max_nfev=rounds).x)


def report(name: str, regrets: Any) -> None:
    if len(regrets) > 0:
        mean, worst = np.expm1([regrets.mean(), regrets.max()])
        print(f"{name}: {len(regrets)} problems, {mean:.1%} slower than the best in the mean and {worst:.0%} at worst")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="libkachel_estimates.so")
    parser.add_argument("files", nargs="+", type=Path, help="what kachel_sweep printed")
    parser.add_argument("--hold-out", nargs="+", default=[], metavar="NxK", help="layers that only test the fit")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--write", action="store_true", help=f"put the new prices into {PRICES.name}")
    arguments = parser.parse_args()

    sweep = Sweep(arguments.library, arguments.files)
    fitted = np.array([f"{n}x{k}" not in arguments.hold_out for *_, n, k in sweep.problems])
    source = PRICES.read_text()
    old = np.array([float(value) for _, value in VALUE.findall(source)])
    new = np.array([float(f"{price:.3g}") for price in fit(sweep, old, fitted, arguments.rounds)])
    for name, prices in (("Old", old), ("New", new)):
        report(f"{name} prices, fitted layers", sweep.regrets(prices)[fitted])
        report(f"{name} prices, other layers", sweep.regrets(prices)[~fitted])
    if arguments.write:
        values = iter(new)
        PRICES.write_text(VALUE.sub(lambda match: f"{match[1]}{next(values):g}", source))


if __name__ == "__main__":
    main()
