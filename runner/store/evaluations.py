"""Following a run's evaluations in its journal, while it is being written."""

import bisect
import math
from pathlib import Path

from runner.store import journal


class Evaluations:
    """The evaluations of one metric, and the best value up to each. Call `update` to read on."""

    def __init__(self, file: Path, metric: str) -> None:
        self._file, self._metric = file, metric
        self._inode = self._offset = 0
        self._logged: int | None = None
        self._steps: list[int] = []
        self._best: list[float | None] = []

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def intervals(self) -> float:
        """How many there are, where a last one that came early counts only in part."""
        has_first = self._steps and self._steps[0] > 0
        return min(len(self), self._steps[-1] / self._steps[0]) if has_first else len(self)

    def count_at(self, step: int) -> int:
        """How many there are up to a step. A run that replays is behind its own journal."""
        return bisect.bisect_right(self._steps, step)

    def best_of_first(self, count: int) -> float | None:
        return self._best[min(count, len(self)) - 1] if self._best else None

    def update(self) -> None:
        inode = self._file.stat().st_ino if self._file.exists() else 0
        if inode != self._inode:  # A journal that is cut back is a new file.
            self._inode, self._offset, self._steps, self._best = inode, 0, [], []
        lines = journal.whole_lines(self._file, self._offset)
        self._offset += len(lines)
        for entry in journal.parse(lines):
            best = entry.metrics.get(f"best/{self._metric}")
            value = entry.metrics.get(self._metric)
            if value is None and best is not None and entry.step == self._logged:
                # What a script logs itself is found to be the best only on the next line.
                count = self.count_at(entry.step - 1)
                self._steps[count:], self._best[count:] = [entry.step], [best]
            if value is None or (self._steps and entry.step <= self._steps[-1]):
                continue
            best, self._logged = self.best_of_first(len(self)) if best is None else best, entry.step
            # Until a learner has reached its target, its scores cannot be the best, and so they
            # say nothing of how the run will rank.
            if best is not None or not math.isfinite(value):
                self._steps.append(entry.step)
                self._best.append(best)
