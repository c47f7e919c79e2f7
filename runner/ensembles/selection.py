"""Choosing an ensemble's members on validation examples.

It is greedy selection (Caruana et al., 2004), but from a mean of the best, and each step must be
beyond chance. On few examples, plain greedy selection fits their noise.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from runner.artifacts.averaging import (
    as_outputs,
    decode_for_averaging,
    drop_penalties,
    meaning_of,
    require_averageable,
    view_of,
)
from runner.artifacts.loading import Trained, load
from runner.artifacts.predictions import (
    Predictions,
    length_of,
    predictions_of,
    rebatch,
    with_outputs,
    without,
)
from runner.artifacts.references import InRun
from runner.artifacts.scoring import Evaluator
from runner.config.objective import Objective
from runner.core.batch import flatten, nest, select
from runner.core.source import Array, Batch, Source, Split
from runner.datasets.arrays import ArraySource
from runner.errors import ConfigError
from runner.keras_fit.compiled import Compiled
from runner.serving.predicting import encoder_of
from runner.serving.signature import Signature
from runner.store.folder import Folder
from runner.tasks.thresholds import threshold_of
from runner.utils.digests import digest_of
from runner.utils.spool import Spool

_PARTS, _NEXT_BEST = 20, 4
# Dropping takes more, since the winner has been picked for its luck too.
_ERRORS_TO_DROP, _ERRORS_TO_ADD = 3.0, 1.5

Means = list[Spool[Batch]]
"""For each fold, the predictions in the form that is averaged."""


class Selection:
    """A candidate is one trial or, with folds, a trial for each. The first is the sweep's winner.

    Each fold is scored by the task of the winner's trial on it, and the score is their mean.
    """

    def __init__(self, winner: Sequence[Folder]) -> None:
        self.candidates: list[Sequence[Folder]] = [winner]
        self.signatures: dict[Folder, Signature] = {}
        self._folds = [_Fold(self._load(trial)) for trial in winner]
        for trial, fold in zip(winner[1:], self._folds[1:], strict=True):
            self._folds[0].require_same_test(fold.signature, fold.evaluator.source, trial)
        self._means: list[Means] = [[fold.own for fold in self._folds]]
        most = math.ceil(_PARTS / len(self._folds))
        in_blocks = bool(winner[0].config().tree["data"].get("time"))
        self._parts = [one.predictions.partition(most, in_blocks=in_blocks) for one in self._folds]

    @property
    def evaluator(self) -> Evaluator:
        """That of the winner's first trial."""
        return self._folds[0].evaluator

    def add(self, candidate: Sequence[Folder]) -> None:
        """Raises if its predictions cannot be averaged with the winner's."""
        pairs = zip(self._folds, candidate, strict=True)
        self._means.append([fold.predict(self._load(trial)) for fold, trial in pairs])
        self.candidates.append(candidate)

    def _load(self, trial: Folder) -> Trained:
        trained = load(InRun(trial))
        self.signatures[trial] = trained.signature
        return trained

    def weights(self, objective: Objective, rounds: int, anchors: Set[Folder]) -> dict[int, float]:
        """Each chosen candidate's share, by its index.

        From the first picks on, each round adds the candidate that helps most, even if it is in
        already, for as long as the gain is beyond chance.
        """

        def cost(picks: list[int]) -> tuple[float, float]:
            found = self.predictions(_shares(picks))
            if objective.metric == "val/loss":
                return objective.cost(statistics.fmean(fold.loss for fold in found)), 0
            scores = mean_scores(found)  # The loss decides between equal accuracies.
            return objective.cost(scores.get(objective.metric.removeprefix("val/"))), scores["loss"]

        picks = self._first_picks(anchors)[:rounds]
        while len(picks) < rounds:
            more = min(([*picks, index] for index in range(len(self.candidates))), key=cost)
            gains = self._part_losses(picks) - self._part_losses(more)
            if not (cost(more) < cost(picks) and _is_positive(gains, _ERRORS_TO_ADD)):
                break
            picks = more
        return _shares(picks)

    def _first_picks(self, anchors: Set[Folder]) -> list[int]:
        """The anchors, for half or more, and the next best: those not clearly behind the winner.

        Validation cannot tell these apart, so their plain mean is safer than any one of them.
        """
        winners = self._part_losses([0])

        def keep_close(indices: Iterable[int]) -> list[int]:
            behind = {index: self._part_losses([index]) - winners for index in indices}
            return [index for index in behind if not _is_positive(behind[index], _ERRORS_TO_DROP)]

        rest = range(1, len(self.candidates))
        own = [0, *keep_close(i for i in rest if self.candidates[i][0] in anchors)]
        others = keep_close([i for i in rest if self.candidates[i][0] not in anchors][:_NEXT_BEST])
        return own * (math.ceil(len(others) / len(own)) or 1) + others

    def _part_losses(self, picks: Sequence[int]) -> Array:
        """The loss on each part of the examples. Their spread tells how much is chance."""
        folds = zip(self.predictions(_shares(picks)), self._parts, strict=True)
        return np.array([fold.take(rows).loss for fold, parts in folds for rows in parts])

    def predictions(self, weights: dict[int, float]) -> list[Predictions]:
        """For each fold, those of this weighted mean of the candidates."""
        return [
            fold.predictions.with_chunks(
                partial(fold.average, {self._means[i][number]: w for i, w in weights.items()})
            )
            for number, fold in enumerate(self._folds)
        ]


def mean_scores(folds: Sequence[Predictions]) -> dict[str, float]:
    return mean_of([fold.scores() for fold in folds])


def mean_of(scores: Sequence[dict[str, float]]) -> dict[str, float]:
    shared = (name for name in scores[0] if all(name in each for each in scores))
    return {name: statistics.fmean(each[name] for each in scores) for name in shared}


def _is_positive(values: Array, errors: float) -> bool:
    """Whether their mean is above 0 by more than so many standard errors."""
    return len(values) > 1 and bool(
        values.mean() > errors * values.std(ddof=1) / len(values) ** 0.5
    )


def evaluator_without_penalties(trained: Trained) -> Evaluator:
    """It scores a trial as an ensemble is scored."""
    evaluator = Evaluator.of(trained)
    if isinstance(evaluator.task, Compiled):
        drop_penalties(evaluator.task.model)
    return evaluator


def _shares(picks: Sequence[int]) -> dict[int, float]:
    return {index: count / len(picks) for index, count in Counter(picks).items()}


class _Fold:
    """One set of validation examples, in each form that a candidate takes them in."""

    def __init__(self, winner: Trained) -> None:
        require_averageable(winner.signature)
        self.signature, self.evaluator = winner.signature, evaluator_without_penalties(winner)
        if (threshold := threshold_of(self.evaluator.task)) and threshold.metric:
            threshold.value = None  # The ensemble will get one of its own.
        self.predictions = predictions_of(winner, "val", self.evaluator)
        self._rows = length_of(next(self.predictions.chunks()))
        self.own = self._decode(self.predictions.chunks(), winner.signature)
        self._forms = {_form(winner): self.evaluator}

    def average(self, weights: dict[Spool[Batch], float]) -> Iterator[Batch]:
        """The examples, with the outputs of a weighted mean of candidates."""
        readers = [(iter(spool), weight) for spool, weight in weights.items()]
        for chunk in self.predictions.chunks():
            means: dict[str, Any] = {}
            for reader, weight in readers:
                for key, values in next(reader).items():
                    means[key] = means.get(key, 0) + values * weight
            outputs = tf.nest.map_structure(np.asarray, as_outputs(means, self.signature))
            yield without(chunk, "outputs") | flatten("outputs", outputs)

    def _decode(self, batches: Iterable[Batch], signature: Signature) -> Spool[Batch]:
        """In the winner's chunks, so that they can be read side by side."""
        chunks = rebatch((select(batch, "outputs") for batch in batches), self._rows)
        means = (decode_for_averaging(nest(chunk, "outputs"), signature) for chunk in chunks)
        return Spool(tf.nest.map_structure(np.asarray, chunk) for chunk in means)

    def predict(self, trained: Trained) -> Spool[Batch]:
        signature = trained.signature
        assert trained.folder
        if meaning_of(signature) != meaning_of(self.signature):
            raise ConfigError(f"{trained.folder.ref} predicts something else than the winner.")
        if known := self._forms.get(_form(trained)):
            size = known.batch_size
            batches = with_outputs(known.source.batches("val", size), trained.network, size)
        else:
            evaluator = Evaluator.of(trained)
            found = predictions_of(trained, "val", evaluator)
            if not found.has_same_examples(self.predictions):
                raise ConfigError(f"{trained.folder.ref} has other validation examples.")
            self.require_same_test(signature, evaluator.source, trained.folder, "val")
            self._forms[_form(trained)], batches = evaluator, found.chunks()
        means = self._decode(batches, signature)
        if not all(np.isfinite(array).all() for chunk in means for array in chunk.values()):
            raise ConfigError(f"{trained.folder.ref} has predictions that are not finite.")
        return means

    def require_same_test(
        self, signature: Signature, source: Source, trial: Folder, *others: Split
    ) -> None:
        """Raise unless one example can be given to both models, and the test split is the same."""
        own = self.evaluator.source
        if view_of(signature) == view_of(self.signature):
            is_same = all(
                _digests(source, split, "inputs") == _digests(own, split, "inputs")
                for split in others
            )
            is_same &= _digests(source, "test", "inputs", "targets") == _digests(
                own, "test", "inputs", "targets"
            )
        else:
            is_known = encoder_of(self.signature).can_share_input_with(signature)
            if not (is_known and isinstance(source, ArraySource) and isinstance(own, ArraySource)):
                raise ConfigError(f"{trial.ref} takes other inputs than the winner.")
            is_same = np.array_equal(source.rows["test"], own.rows["test"])
        if not is_same:
            raise ConfigError(
                f"The data gave {trial.ref} other test examples or inputs than the winner, so "
                "they cannot be scored together."
            )


def _form(trained: Trained) -> tuple[str, str]:
    assert trained.folder
    return trained.folder.config().tree["pinned"]["data_digest"], view_of(trained.signature)


def _digests(source: Source, split: Split, *parts: str) -> list[str]:
    batches = source.batches(split, 256) if source.size(split) else ()
    return [
        digest_of(*(array for part in parts for array in select(batch, part).values()))
        for batch in batches
    ]
