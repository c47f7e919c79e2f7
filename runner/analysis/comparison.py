"""What sets some runs apart: their settings, data and code, and their scores with intervals."""

import difflib
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from runner.config.config import Config
from runner.config.tree import ABSENT, Tree, is_under
from runner.errors import TrialrunError
from runner.store import migrate
from runner.store.folder import SIGNATURE, Folder
from runner.store.provenance import Provenance
from runner.store.result import Result
from runner.store.scores import tested_scores, validation_scores
from runner.usercode import user_files
from runner.usercode.user_code import is_stock
from runner.utils.redaction import redact, redact_values

if TYPE_CHECKING:
    from runner.artifacts.predictions import Predictions

Columns = dict[str, list[Any]]
"""A value from each run, by name. It is `ABSENT` where a run has none."""

_BOOKKEEPING = (
    *("name", "checkpoint", "diagnostics"),
    *("train.log_every", "train.export_to", "train.export_format"),
)
# Any other setting of a task may change its loss, as may those of a user's own task.
_LEAVE_THE_LOSS = (
    *("task.metrics", "task.weighted_metrics", "task.auc", "task.positive", "task.threshold"),
    *("task.from_logits", "task.non_negative", "task.target_every"),
    *("task.sample_length", "task.sample_top", "task.beside_truth"),
)
CONFIDENCE = 0.95
_GROUPS = 40


@dataclass(frozen=True)
class Compared:
    label: str
    folder: Folder
    result: Result
    config: Config
    provenance: Provenance


@dataclass(frozen=True)
class Edit:
    """How a file of one run's code differs from the first run's."""

    run: str
    file: str
    diff: str


class Comparison:
    def __init__(self, folders: Sequence[Folder]) -> None:
        self.runs = [
            Compared(label, folder, folder.result(), folder.config(), folder.provenance())
            for label, folder in zip(_labels(folders), folders, strict=True)
        ]
        self.settings = _without_implied(_differing(list(map(_settings, self.runs))))
        self.data = _differing(list(map(_data, self.runs)))
        self.versions = _differing(list(map(_versions, self.runs)))
        self.code = [edit for run in self.runs[1:] for edit in _edits(self.runs[0], run)]
        self.scores = _columns(list(map(_scores, self.runs)))

    def has_same_loss(self, index: int) -> bool:
        """Whether a run's loss measures what the first run's does."""
        pairs = (
            # Another task lacks a setting that is off in this one.
            [None if value is ABSENT else value or None for value in (values[0], values[index])]
            for key, values in self.settings.items()
            if (key.startswith("task.") or key == "data.weight")
            and not is_under(key, *_LEAVE_THE_LOSS)
        )
        return all(first == other for first, other in pairs)


def _labels(folders: Sequence[Folder]) -> list[str]:
    """Each run's id, with as much more as it takes to tell them apart."""
    ids = [folder.ref for folder in folders]
    named = [f"{folder.result().name}/{folder.ref}" for folder in folders]
    distinct = (labels for labels in (ids, named) if len(set(labels)) == len(set(folders)))
    return next(distinct, [str(folder.path) for folder in folders])


def _columns(trees: Sequence[Tree]) -> Columns:
    keys = dict.fromkeys(key for tree in trees for key in tree)
    return {key: [tree.get(key, ABSENT) for tree in trees] for key in keys}


def _differing(trees: Sequence[Tree]) -> Columns:
    columns = _columns(trees).items()
    return {key: values for key, values in columns if values.count(values[0]) < len(values)}


def _settings(run: Compared) -> Tree:
    settings = redact_values(run.config.parameters())
    return {key: value for key, value in settings.items() if not is_under(key, *_BOOKKEEPING)}


def _without_implied(settings: Columns) -> Columns:
    """`optimizer=sgd` says all that its `_target_` does."""
    return {
        key: values
        for key, values in settings.items()
        if not key.endswith("._target_")
        or key.removesuffix("._target_") not in settings
        or not all(is_stock(str(value)) for value in values)
    }


def _data(run: Compared) -> Tree:
    facts = {"digest": run.config.tree["pinned"].get("data_digest")}
    with suppress(OSError, TrialrunError):  # A trial that never started has no signature.
        signature = migrate.signature((run.folder.path / SIGNATURE).read_bytes(), run.label)
        columns = signature.encoding.get("columns", [])
        shapes = {field["name"]: field["shape"] for field in signature.input_fields.values()}
        return facts | {
            "classes": signature.classes,
            **{f"column {column['name']}": column["kind"] for column in columns},
            **{f"shape of {name}": shape for name, shape in shapes.items() if not columns},
        }
    return facts


def _versions(run: Compared) -> Tree:
    return run.provenance.versions | {"git commit": run.provenance.git_commit}


def _scores(run: Compared) -> Tree:
    result = run.result
    scores = validation_scores(run.folder, result) | tested_scores(result)
    baseline = f"baseline/{result.objective.metric}"
    return scores | ({baseline: result.metrics[baseline]} if baseline in result.metrics else {})


def _files(run: Compared) -> dict[str, bytes]:
    code = run.folder.code
    files = [*code.rglob("*.py"), *user_files.kept_in(code)]
    return {str(file.relative_to(code)): file.read_bytes() for file in files}


def _edits(first: Compared, other: Compared) -> Iterator[Edit]:
    before, after = _files(first), _files(other)
    for file in sorted(before | after):
        if before.get(file) != after.get(file):
            names = f"{first.label}/{file}", f"{other.label}/{file}"
            yield Edit(other.label, file, _diff(before.get(file), after.get(file), *names))
    kept = {file.partition("/")[0].removesuffix(".py") for file in before | after}
    digests = first.provenance.modules, other.provenance.modules
    for module, values in _differing(digests).items():
        if module.partition(".")[0] not in kept and ABSENT not in values:
            yield Edit(other.label, module, f"The installed module {module} differs.")


def _diff(before: bytes | None, after: bytes | None, old_name: str, new_name: str) -> str:
    try:
        old, new = ((content or b"").decode().splitlines() for content in (before, after))
    except UnicodeDecodeError:
        return f"{old_name} and {new_name} differ."
    lines = "\n".join(difflib.unified_diff(old, new, old_name, new_name, n=1, lineterm=""))
    return redact(lines, is_code=True) or f"{old_name} and {new_name} differ in line endings."


@dataclass(frozen=True)
class ConfidenceInterval:
    """For the difference between two models' scores on the same examples."""

    metric: str
    difference: float
    low: float
    high: float

    @property
    def covers_zero(self) -> bool:
        return self.low <= 0 <= self.high


@dataclass(frozen=True)
class Jackknife:
    """A model's scores with one group of examples left out at a time.

    That suits any metric, as a bootstrap does, and needs tens of scorings instead of a thousand.
    """

    scores: dict[str, float]
    without_each_group: list[dict[str, float]]

    @classmethod
    def of(cls, predictions: "Predictions", *, in_blocks: bool = False) -> Self:
        rows = np.arange(len(predictions))
        groups = predictions.partition(_GROUPS, in_blocks=in_blocks)
        left_out = groups if len(groups) > 1 else []
        rests = (predictions.take(np.delete(rows, group)) for group in left_out)
        return cls(predictions.scores(), [rest.scores() for rest in rests])

    def minus(self, other: "Jackknife") -> Iterator[ConfidenceInterval]:
        """An interval for each metric that both have, and that is finite in both."""
        from scipy import special  # It is slow to import.

        pairs = list(zip(self.without_each_group, other.without_each_group, strict=True))
        if not pairs:
            return
        t_quantile = special.stdtrit(len(pairs) - 1, (1 + CONFIDENCE) / 2)
        for metric in self.scores:
            if metric not in other.scores:
                continue
            difference = self.scores[metric] - other.scores[metric]
            variance = (len(pairs) - 1) * np.var([a[metric] - b[metric] for a, b in pairs])
            margin = float(t_quantile * np.sqrt(variance))
            if math.isfinite(difference + margin):
                yield ConfidenceInterval(
                    metric, difference, difference - margin, difference + margin
                )
