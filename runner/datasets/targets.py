"""Telling what kind of target some values are, and making them ready for its task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from runner.core.source import Array
from runner.core.spec import Spec, TargetKind
from runner.errors import ConfigError, DataError, did_you_mean
from runner.serving.files import natural_order

_MOST_NUMBERS_THAT_ARE_CLASSES = 20
_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Targets:
    kind: TargetKind
    values: Array
    """Class numbers, or a row of floats for each example."""
    names: tuple[str, ...]

    @classmethod
    def of(
        cls,
        raw: Array,
        wanted: TargetKind | None,
        *,
        names: Sequence[str] = (),
        known: Spec | None = None,
    ) -> "Targets":
        """`wanted` is the chosen task's kind. `known` is the spec of an already trained model."""
        raw = np.asarray(raw)
        raw = raw[:, 0] if raw.shape[1:] == (1,) else raw
        if raw.ndim not in (1, 2) or not len(raw):
            raise DataError(
                f"The targets have the shape {raw.shape}. Give a value or a row for each."
            )
        if raw.dtype.kind == "f" and not (finite := np.isfinite(raw.reshape(len(raw), -1))).all():
            raise DataError(f"The target of example {finite.all(1).argmin()} is NaN or infinite.")
        kind = known.target if known else wanted or _guess(raw)
        if kind == "class":
            return cls._classes(raw, known.classes if known else names)
        if kind not in ("value", "labels"):
            raise ConfigError(f"This task needs {kind} as targets, which this data has not.")
        if raw.dtype.kind not in "biuf" or (kind == "labels" and not np.isin(raw, (0, 1)).all()):
            needs = "numbers" if kind == "value" else "columns of 0 and 1"
            raise ConfigError(f"This task needs {needs} as targets, not {raw[0]}. Try task=auto.")
        rows = raw.reshape(len(raw), -1).astype(np.float32)
        return cls(kind, rows, tuple(names or map(str, range(rows.shape[1]))))

    @classmethod
    def _classes(cls, raw: Array, names: Sequence[str]) -> "Targets":
        if raw.ndim == 2:
            if not _is_one_hot(raw):
                raise ConfigError(
                    "Each example has several targets. Try task=multilabel or regression."
                )
            names, raw = names or list(map(str, range(raw.shape[1]))), raw.argmax(1)
        distinct, members = np.unique(raw, return_inverse=True)
        found = list(map(_name, distinct.tolist()))
        if not names:
            names = found if raw.dtype.kind in "biuf" else sorted(found, key=natural_order)
        elif raw.dtype.kind in "iu" and not set(found) <= set(names):
            found = [names[each] if 0 <= each < len(names) else str(each) for each in distinct]
        if not 2 <= len(names) <= _MOST_CLASSES:
            raise DataError(
                f"The targets have {len(names):,} distinct values, such as {found[0]}. A "
                f"classifier needs from 2 to {_MOST_CLASSES:,}."
            )
        indices = {name: index for index, name in enumerate(names)}
        if unknown := [name for name in found if name not in indices]:
            hint = did_you_mean(unknown[0], names)
            raise DataError(f"The target {unknown[0]} is not one of the classes. {hint}")
        numbers = np.array([indices[name] for name in found], np.int32)
        return cls("class", numbers[members], tuple(names))

    def spec(self, input_shape: Sequence[int], train: Array) -> Spec:
        """Whatever it says of the targets is learned from the rows in `train`."""
        seen, count = self.values[train], len(self.names)
        spec = Spec(
            input_shape=tuple(input_shape), outputs=count, target=self.kind, classes=self.names
        )
        if not len(seen):
            return spec
        if self.kind == "value":
            return with_statistics(spec, seen)
        counts = np.bincount(seen, minlength=count) if self.kind == "class" else seen.sum(0)
        return replace(spec, frequencies=_floats(counts / len(seen)))

    def __str__(self) -> str:
        shown = ", ".join(self.names[:10]) + (", …" if len(self.names) > 10 else "")
        if self.kind == "value":
            return "a number" if len(self.names) == 1 else f"{len(self.names)} numbers"
        return f"{'one' if self.kind == 'class' else 'any'} of {len(self.names)} classes ({shown})"


def with_statistics(spec: Spec, seen: Array) -> Spec:
    """`seen` has a row of numeric targets for each training example."""
    mean, scale = _mean_and_scale(seen)
    spec = replace(spec, target_mean=mean, target_scale=scale, target_min=_floats(seen.min(0)))
    if seen.min() < 0:
        return spec
    shift = np.array([_log_shift(column) for column in seen.T])
    mean, scale = _mean_and_scale(np.log(seen + shift))
    return replace(spec, log_shift=_floats(shift), log_mean=mean, log_scale=scale)


def _mean_and_scale(values: Array) -> tuple[tuple[float, ...], tuple[float, ...]]:
    spread = values.std(0, np.float64)
    return _floats(values.mean(0, np.float64)), _floats(spread + (spread == 0))


def _log_shift(values: Array) -> float:
    """Zero has no logarithm. One of the smallest values is added, which for counts is 1."""
    if values.all():
        return 0.0
    return float(np.quantile(values[values > 0], 0.01, method="lower")) if values.any() else 1.0


def _floats(values: Array) -> tuple[float, ...]:
    return tuple(values.tolist())


def _name(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _is_one_hot(raw: Array) -> bool:
    return bool(np.isin(raw, (0, 1)).all() and (raw.sum(1) == 1).all())


def _guess(raw: Array) -> TargetKind:
    if raw.ndim == 2:
        return "class" if _is_one_hot(raw) else "labels" if np.isin(raw, (0, 1)).all() else "value"
    if raw.dtype.kind not in "iuf":
        return "class"
    distinct = np.unique(raw)
    are_numbered = raw.dtype.kind != "f" and distinct[0] == 0 and distinct[-1] == len(distinct) - 1
    are_few = len(distinct) <= _MOST_NUMBERS_THAT_ARE_CLASSES and (distinct % 1 == 0).all()
    return "class" if (are_few or are_numbered) and 2 * len(distinct) <= len(raw) else "value"
