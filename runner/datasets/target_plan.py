"""Whether a user's targets are made ready for one of trialrun's tasks, or left as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from runner.core.batch import select
from runner.core.source import Array, Batch, Context
from runner.core.spec import GIVEN, Field, Spec
from runner.datasets.forms import as_keras_would, describe, field_of
from runner.datasets.targets import Targets
from runner.errors import ConfigError, DataError, TrialrunError

_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class TargetPlan:
    read: Targets | None
    """The targets as classes, labels or numbers, if they can be read so."""
    is_given: bool
    """Whether the batches hold the user's own targets rather than those."""
    found: Mapping[str, Field]
    notes: Sequence[str]
    problem: TrialrunError | None = None
    """Why they cannot be read. It is no problem for a model with a loss of its own."""
    names_apply: bool = True
    """False if the given targets are numbers, such as 1 to 3, that `read` numbers otherwise."""

    @classmethod
    def of(
        cls,
        raw: Array | None,
        context: Context,
        found: Mapping[str, Field],
        classes: Sequence[str] = (),
        *,
        is_sample: bool = False,
    ) -> "TargetPlan":
        """`raw` is the targets if `is_plain`. `is_sample` says that they are only some of them."""
        found = {key: field for key, field in found.items() if not key.startswith("inputs")}
        wanted = context.spec.target if context.spec else context.wanted
        weights = select(found, "weights")
        are_weights_plain = all(key == "weights" and not weights[key].shape for key in weights)
        if wanted == GIVEN or (wanted is None and (raw is None or not are_weights_plain)):
            if raw is None or raw.dtype != object or not (context.spec and context.spec.classes):
                return cls._given(found)
            # The trained model's classes were names, which were numbered for it.
            context = replace(context, spec=replace(context.spec, target="class"))
        if raw is None:
            raise ConfigError(
                "This task needs a value or a row as each example's target, and the data has "
                f"{_described(found)}. Try task=auto."
            )
        if not are_weights_plain:
            raise DataError("This task takes one weight for each example. Try task=auto.")
        try:
            read = _read(raw, context, classes, is_sample)
        except TrialrunError as error:
            if wanted:
                raise
            return replace(cls._given(found), problem=error)
        return cls(read, False, found, [f"target: {read}{_change(raw, read)}"])

    @classmethod
    def _given(cls, found: Mapping[str, Field], read: Targets | None = None) -> "TargetPlan":
        note = f"target: {_described(found)}" + (
            ", left as given" if select(found, "targets") else ""
        )
        return cls(read, True, found, [note])

    def for_compiled_model(self, *, numbers_names: bool) -> "TargetPlan":
        read = self.read
        if read and self.found["targets"].dtype == "string":
            # No loss takes the names of classes. Text that seldom repeats is something else.
            are_names = numbers_names and 2 * len(read.names) <= len(read.values)
            return self if are_names else self._given(self.found)
        is_row = read and self.found["targets"].shape == (len(read.names),)
        is_true = read and (read.kind != "class" or is_row or _are_numbered(read.names))
        return replace(self._given(self.found, read), names_apply=bool(is_true))

    def spec(self, train: Array) -> Spec:
        """A spec without its inputs. What it says of the targets is learned from these rows."""
        if self.read is None:
            shape = next(iter(select(self.found, "targets").values()), Field((), "")).shape
            return Spec(input_shape=(), outputs=(shape and shape[-1]) or 1, target=GIVEN)
        spec = self._hard().spec((), train)
        if not self.is_given:
            return spec
        spec = replace(spec, target=GIVEN, target_mean=(), target_scale=())
        has_classes = self.names_apply and self.read.kind != "value"
        return spec if has_classes else replace(spec, classes=(), frequencies=())

    @property
    def strata(self) -> Array | None:
        return self._hard().values if self.read else None

    def _hard(self) -> Targets:
        assert self.read
        return replace(self.read, values=self.read.values.argmax(1)) if self._is_soft else self.read

    @property
    def _is_soft(self) -> bool:
        return bool(self.read and self.read.kind == "class" and self.read.values.ndim == 2)

    def at(self, arrays: Mapping[str, Any], rows: Array) -> Batch:
        """The targets and weights of some of the examples that the plan was made from."""
        batch = {key: self._converted(key, arrays[key][rows]) for key in self._unread}
        return (
            batch | {"targets": self.read.values[rows]}
            if self.read and not self.is_given
            else batch
        )

    def batch(self, arrays: Batch) -> Batch:
        """The targets and weights of any other examples."""
        converted = {key: self._converted(key, arrays[key]) for key in self._unread}
        if self.is_given or self.read is None:
            return converted
        raw, names = arrays["targets"], self.read.names
        if self._is_soft:
            return converted | {"targets": raw.astype(np.float32)}
        are_numbers = raw.dtype.kind in "iu" and raw.ndim == 1 and self.read.kind == "class"
        if (
            are_numbers
            and names[-1] == str(len(names) - 1)
            and 0 <= raw.min() <= raw.max() < len(names)
        ):
            return converted | {"targets": raw.astype(np.int32)}
        known = Spec(input_shape=(), outputs=len(names), target=self.read.kind, classes=names)
        return converted | {"targets": Targets.of(raw, None, known=known).values}

    @property
    def _unread(self) -> list[str]:
        return [key for key in self.found if self.is_given or key != "targets"]

    @staticmethod
    def _converted(key: str, array: Array) -> Array:
        return array.astype(np.float32) if key.startswith("weights") else as_keras_would(array)

    @property
    def fields(self) -> dict[str, Field]:
        fields = {
            key: Field(shape, "float32" if key.startswith("weights") or "float" in dtype else dtype)
            for key, (shape, dtype) in self.found.items()
        }
        if self.read and not self.is_given:
            fields["targets"] = field_of(self.read.values)
        return fields


def is_plain(found: Mapping[str, Field]) -> bool:
    """Whether each example has a value or a row as its one target."""
    return "targets" in found and len(shape := found["targets"].shape) <= 1 and None not in shape


def _described(found: Mapping[str, Field]) -> str:
    said = [
        f"{describe(key).removeprefix('targets')} {dtype} of shape {shape}".lstrip()
        for key, (shape, dtype) in select(found, "targets").items()
    ]
    return "; ".join(said) or "none"


def _read(raw: Array, context: Context, classes: Sequence[str], is_sample: bool) -> Targets:
    known = context.spec
    wanted = known.target if known else context.wanted
    # Rows that are one-hot in a sample may be mixed in the next batch.
    are_soft = _are_distributions(raw) and (is_sample or not np.isin(raw, (0, 1)).all())
    if wanted in (None, "class") and are_soft:
        names = known.classes if known else classes or list(map(str, range(raw.shape[1])))
        if len(names) != raw.shape[1]:
            raise DataError(
                f"The soft labels have {raw.shape[1]} columns, for {len(names)} classes."
            )
        return Targets("class", raw.astype(np.float32), tuple(names))
    if is_sample and not known and wanted in (None, "class") and _look_numbered(raw, wanted):
        # The sample may lack a rare class, which must not shift the numbers of the others.
        wanted, classes = "class", list(map(str, range(int(raw.max()) + 1)))
    return Targets.of(raw, wanted, names=classes, known=known)


def _are_distributions(raw: Array) -> bool:
    if raw.dtype.kind != "f" or raw.ndim != 2 or raw.shape[1] < 2:
        return False
    return bool((raw >= 0).all() and np.allclose(raw.sum(1), 1, atol=1e-3))


def _look_numbered(raw: Array, wanted: str | None) -> bool:
    if raw.dtype.kind not in "iu" or raw.size != len(raw) or raw.min() < 0:
        return False
    is_dense = 2 * len(np.unique(raw)) > raw.max() and raw.min() == 0
    return bool(0 < raw.max() < _MOST_CLASSES and (wanted or is_dense))


def _are_numbered(names: Sequence[str]) -> bool:
    """Whether they are 0, 1, 2 and so on, or are names that were given to those numbers."""
    are_numbers = all(name.lstrip("-").replace(".", "").isdecimal() for name in names)
    return not are_numbers or list(names) == list(map(str, range(len(names))))


def _change(raw: Array, read: Targets) -> str:
    if read.kind != "class":
        return ""
    if read.values.ndim == 2:
        return "" if np.isin(raw, (0, 1)).all() else ", as soft labels"
    return (
        "" if _are_numbered(read.names) else f", numbered 0 to {len(read.names) - 1} for the model"
    )
