"""The user's own logging, by MLflow or `tf.summary`, as part of the run's record."""

import math
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from runner.store import journal as journals
from runner.store.folder import Folder
from runner.store.journal import Journal
from runner.utils.import_hooks import after_import


@dataclass
class _Curve:
    """The steps that one metric has taken."""

    sources: dict[int, str] = field(default_factory=dict)
    end: int = 0
    shift: int = 0

    def place(self, given: int, source: str, *, may_shift: bool) -> int | None:
        """A free step, or None for a value that the other library has already brought.

        Steps that start again, as in a second fold, count on. So do values without a step, which
        MLflow gives the step 0.
        """
        step = given + self.shift * may_shift
        if self.sources.get(step, source) != source:
            return None
        if step in self.sources:
            step = self.end + given * may_shift
            self.shift = self.end if may_shift else self.shift
        self.sources[step], self.end = source, max(self.end, step + 1)
        return step


class OwnLogging:
    def __init__(
        self,
        folder: Folder,
        journal: Journal,
        step: Callable[[], int],
        on_metrics: Callable[[int, dict[str, float]], None] = lambda step, metrics: None,
    ) -> None:
        """`step` is the run's present one. `on_metrics` follows what is recorded outside stages."""
        self._folder, self._journal = folder, journal
        self._step, self._on_metrics = step, on_metrics
        self._curves = defaultdict[str, _Curve](_Curve)
        self._ours: set[str] = set()
        self._our_curves: dict[str, dict[int, float]] | None = None
        self._is_entered = self._is_in_stage = False
        self._lock = threading.RLock()

    @contextmanager
    def entered(self) -> Iterator[None]:
        from runner.nn.summary_internals import following_scalars

        def redirect_mlflow() -> None:
            from runner.tracking.own_mlflow_internals import logging_into

            record = partial(self._record, "mlflow")
            later.enter_context(logging_into(self._folder, record, lambda: self._is_in_stage))

        with (
            ExitStack() as later,
            after_import("mlflow", redirect_mlflow),
            following_scalars(partial(self._record, "summary")),
        ):
            self._is_entered = True
            try:
                yield
            finally:
                self._is_entered = False  # A traced function may outlive the run.

    @contextmanager
    def in_stage(self, names: Iterable[str]) -> Iterator[None]:
        """Around a `fit`. `names` are the metrics that it records itself."""
        self._ours.update(names)
        self._is_in_stage = True
        try:
            yield
        finally:
            self._is_in_stage, self._our_curves = False, None

    def _record(self, source: str, step: int, metrics: Mapping[str, float]) -> None:
        if not self._is_entered:
            return
        given = self._step() if self._is_in_stage else max(0, step)
        lines = defaultdict[int, dict[str, float]](dict)
        with self._lock:
            for key, value in metrics.items():
                if name := self._name(key, value):
                    at = self._curves[name].place(given, source, may_shift=not self._is_in_stage)
                    if at is not None:
                        lines[at][name] = value
            for at, values in lines.items():
                self._journal.append(at, values)
        if not self._is_in_stage:
            for at, values in lines.items():
                self._on_metrics(at, values)

    def _name(self, key: str, value: float) -> str | None:
        """The name to record a value by, or None if the run has it already."""
        name = re.sub(r"^val_", "val/", key)
        if self._is_in_stage:
            spelt = re.sub(r"^val(idation)?_", "val/", key), f"train/{key.removeprefix('train_')}"
            return name if self._ours.isdisjoint(spelt) else None
        if name not in self._ours:
            return name
        if self._our_curves is None:
            self._our_curves = journals.curves(journals.read(self._folder.journal))
        known = self._our_curves.get(name, {}).values()
        # Another value is a measurement of the script's own, such as a mean over folds.
        is_repeat = any(math.isclose(value, one, rel_tol=1e-6) for one in known)
        return None if is_repeat else f"script/{key}"
