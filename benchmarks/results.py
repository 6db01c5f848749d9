"""Results that survive an interrupted benchmark, and their summary."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

Key = tuple[str | int, ...]


class ResultLog:
    """A file with one JSON line for each finished job. A line that an interrupt cut short is computed again."""

    def __init__(self, path: str | Path) -> None:
        self._path, self._results = Path(path), dict[Key, dict[str, float]]()
        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        for line in filter(bytes.strip, lines):
            try:
                entry = json.loads(line)
                self._results[tuple(entry["key"])] = entry["result"]
            except (ValueError, KeyError, TypeError):
                if not b'{"key": '.startswith(line[:8]):
                    raise SystemExit(f"{path} holds something other than results. Name another file.") from None

    def __contains__(self, key: Key) -> bool:
        return key in self._results

    def __getitem__(self, key: Key) -> dict[str, float]:
        return self._results[key]

    def add(self, key: Key, result: Mapping[str, float]) -> None:
        self._results[key] = dict(result)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a") as file:
            # The line break comes first, so that it also ends a line that was cut short.
            file.write("\n" + json.dumps({"key": key, "result": self._results[key]}))


def mean_and_error(values: Sequence[float], digits: int = 3) -> str:
    """The mean, with its standard error if there are several values."""
    mean = f"{statistics.fmean(values):.{digits}f}"
    if len(values) > 1:
        mean += f" ± {statistics.stdev(values) / math.sqrt(len(values)):.{digits}f}"
    return mean.replace("-", "−")
