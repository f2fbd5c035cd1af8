"""Regular expressions from a checkpoint's config, compiled and matched within a budget of time."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _limits

# Verbose mode, comments and recursion would hide repeats from _expansion.
_UNUSUAL_GROUP = re.compile(r"\(\?(?![:=!]|<[=!]|P[<=]|i[):])")
_COUNTED_REPEAT = re.compile(r"\{(\d+)")
_REPEATED_GROUP = re.compile(r"[)}]\+")


class Patterns:
    """All share one budget of processor time, so many patterns cannot add up to more than a single slow one."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._compiled: dict[str, Any] = {}
        self._seconds_left = _limits.PATTERN_SECONDS

    def add(self, pattern: str) -> None:
        import regex

        if len(pattern) > _limits.PATTERN_LENGTH:
            raise self._error(pattern, f"has {len(pattern)} characters, and the limit is {_limits.PATTERN_LENGTH}")
        if _UNUSUAL_GROUP.search(pattern):
            raise self._error(pattern, "has a flag, a comment or a kind of group that Kachel does not support")
        if _expansion(pattern) > _limits.PATTERN_EXPANSION:
            raise self._error(pattern, f"has repeats that may expand past {_limits.PATTERN_EXPANSION} characters")
        with self._timed(pattern):
            try:
                self._compiled[pattern] = regex.compile(pattern, regex.VERSION0, cache_pattern=False)
            except (regex.error, ValueError, RecursionError) as error:
                raise self._error(pattern, f"is not valid: {error}") from error

    def first_match(self, name: str) -> str | None:
        """Of those that match at the name's start, the one that was added first."""
        self._seconds_left += _limits.PATTERN_SECONDS_PER_NAME
        for pattern, compiled in self._compiled.items():
            with self._timed(pattern):
                if compiled.match(name, timeout=self._seconds_left):
                    return pattern
        return None

    @contextmanager
    def _timed(self, pattern: str) -> Iterator[None]:
        start = time.thread_time()
        try:
            yield
            self._seconds_left -= time.thread_time() - start
        except TimeoutError:
            self._seconds_left = 0
        if self._seconds_left <= 0:
            raise self._error(pattern, f"is too slow: all patterns together have about {_limits.PATTERN_SECONDS:g} s")

    def _error(self, pattern: str, cause: str) -> ValueError:
        return ValueError(f"{self._origin}: among the targets, the pattern {pattern[:200]!r} {cause}")


def _expansion(pattern: str) -> float:
    """An upper bound on the compiled size. The library unrolls a repeat's least count, with no timeout."""
    copies = [float(count) + 1 for count in _COUNTED_REPEAT.findall(pattern)]
    copies += [2.0 for _ in _REPEATED_GROUP.findall(pattern)]
    return len(pattern) * math.prod(copies)
