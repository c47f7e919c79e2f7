"""Why a run diverged. It is deterministic, so it is replayed to its bad step and examined there."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from runner.config.settings import DiagnosticsSettings
from runner.core.hook import Report
from runner.core.source import Batch
from runner.core.status import Status
from runner.errors import TrialrunError
from runner.nn.variables import values_of
from runner.run.autopsy import Culprit, first_non_finite
from runner.run.build import Build, build
from runner.run.cluster import in_one_process
from runner.run.default_hooks import Measuring
from runner.store.archive import DamagedError
from runner.store.folder import Folder
from runner.training.engine import GRADIENT_NORM
from runner.training.loop import Scheduled, train
from runner.utils.terminal import say

Cause = Literal["data", "rate", "layer", "loss"]

_LEAD_UP_STEPS = 10
_SHORT_REPLAY_STEPS = 1000
# No sound run comes near these.
_EXPLOSIVE_GROWTH = 1e3
_ABSURD_WEIGHT = 1e4


class Moment(NamedTuple):
    step: int
    lr: float
    loss: float
    gradient_norm: float


@dataclass(frozen=True)
class Findings:
    step: int
    cause: Cause
    bad_examples: dict[str, list[int]]
    """By part of the batch, the places in the data of the examples that are not finite there."""
    culprit: Culprit | None
    largest_weight: float
    lead_up: list[Moment]
    """The last steps, the bad one included."""


def examine(folder: Folder) -> Findings:
    built = build(in_one_process(folder.config()), is_at_start=True)
    lead_up = _replay(folder, built)
    trainer = built.trainer
    batch, key = trainer.next_batch(), trainer.recipe.controls(trainer.step, 1).key[0]
    bad_examples, culprit = _bad_examples(batch), first_non_finite(trainer.engine, batch, key)
    largest = max(float(np.abs(values).max()) for values in values_of(trainer.engine.trainable))
    norms = [moment.gradient_norm for moment in lead_up[:-1]]
    has_exploded = not largest < _ABSURD_WEIGHT or (
        bool(norms) and norms[-1] > _EXPLOSIVE_GROWTH * min(norms) > 0
    )
    cause: Cause = (
        "data" if bad_examples else "rate" if has_exploded else "layer" if culprit else "loss"
    )
    return Findings(trainer.step + 1, cause, bad_examples, culprit, largest, lead_up)


def _replay(folder: Folder, built: Build) -> list[Moment]:
    """Bring the trainer to just before the bad step. Nothing is written."""
    trainer, reached = built.trainer, folder.result().step
    measuring = Measuring(built, DiagnosticsSettings.all_off())
    steps = folder.checkpoints.steps()
    # The run's last checkpoint is at its last good step, too late to show what led up to it.
    early_enough = [step for step in steps if step <= reached - _LEAD_UP_STEPS]
    if not early_enough and reached > _SHORT_REPLAY_STEPS:
        early_enough = steps[:-1][:1]
    for step in reversed(early_enough):
        with suppress(DamagedError):
            measuring.state.set_state(folder.checkpoints.load(step, with_best=False).state)
            break
    say(f"Replaying {folder.ref} from step {trainer.step:,}…")
    lead_up: deque[Moment] = deque(maxlen=_LEAD_UP_STEPS)

    def note(step: int, values: dict[str, float]) -> None:
        loss = sum(value for name, value in values.items() if name != GRADIENT_NORM)
        rate = trainer.recipe.lr * trainer.recipe.schedule(step - 1)
        lead_up.append(Moment(step, rate, loss, values[GRADIENT_NORM]))

    def watch(report: Report) -> None:
        stretch = trainer.latest
        first = report.step - len(stretch.rates) + 1
        for row in range(len(stretch.rates)):
            note(first + row, {name: float(each[row]) for name, each in stretch.values.items()})
        if stretch.refused:
            note(report.step + 1, stretch.refused)

    hooks = measuring.followed_by(Scheduled(watch, always=True))
    stop = train(trainer, reached + _LEAD_UP_STEPS, hooks)
    if stop.status is not Status.DIVERGED:
        raise TrialrunError(
            f"The replay went past step {reached + 1:,} without diverging. The hardware, the "
            "libraries or a random op outside Keras's seeds must differ. Try rerun with "
            "debug=numerics."
        )
    return list(lead_up)


def _bad_examples(batch: Batch) -> dict[str, list[int]]:
    found = {}
    for name, values in batch.items():
        is_bad = ~np.isfinite(values).reshape(len(values), -1).all(axis=1)
        if is_bad.any():
            found[name] = sorted(set(batch["index"][is_bad].tolist()))
    return found
