"""The rule by which an ensemble picks, on losses whose truth is known."""

from types import SimpleNamespace

import numpy as np

from runner.artifacts.predictions import Predictions
from runner.config.objective import Objective
from runner.core.source import SourceExtras
from runner.ensembles.selection import Selection


def partition(size, most, blocks=None):
    source = SourceExtras()
    source.blocks = blocks
    chunks = [{"index": np.arange(size)}]
    return Predictions(chunks.__iter__, size, SimpleNamespace(source=source)).partition(most)


class Errors:
    """The squared errors of some predictions."""

    def __init__(self, errors):
        self.errors, self.loss = errors, float(np.square(errors).mean())

    def __len__(self):
        return len(self.errors)

    def take(self, rows):
        return Errors(self.errors[rows])


class OfErrors(Selection):
    """Each row is a candidate's errors, and is named by its index."""

    def __init__(self, errors):
        self.errors, self._parts = errors, [partition(errors.shape[1], 20)]
        self.candidates = [[index] for index in range(len(errors))]

    def predictions(self, weights):
        return [Errors(sum(self.errors[index] * weight for index, weight in weights.items()))]


def choose(errors, users):
    return OfErrors(np.array(errors)).weights(Objective("val/loss", "min"), 25, {0, users})


def test_without_evidence_the_winner_and_the_users_config_keep_their_share():
    shares = []
    for seed in range(20):
        random = np.random.default_rng(seed)
        errors = random.normal(size=60) + 0.05 * random.normal(size=(30, 60))
        winner = np.square(errors).mean(1).argmin()
        weights = choose([errors[winner], *np.delete(errors, winner, 0)], users=1)
        shares.append(weights[0] + weights.get(1, 0))
    assert np.mean(shares) > 0.35  # Equal shares would give them 0.07.


def test_evidence_drops_a_poor_config_and_adds_one_that_helps():
    random = np.random.default_rng(0)
    own, shared = random.normal(size=(2, 4000))
    poor = [3 * own + shared] * 6
    weights = choose([own + shared, *poor, -1.5 * own + shared], users=1)
    assert weights.keys() == {0, 7}


def test_a_poor_config_is_dropped_from_a_file_that_is_sorted_by_class():
    good = 0.1 * np.random.default_rng(0).normal(size=2000)
    blind_to_the_rare_class = np.r_[good[:1900], np.ones(100)]
    assert choose([good, blind_to_the_rare_class], users=0) == {0: 1}


def test_the_examples_of_a_group_count_as_one_piece_of_evidence():
    parts = partition(6, 20, blocks=np.array([7, 3, 7, 5, 3, 7]))
    assert [part.tolist() for part in parts] == [[1, 4], [3], [0, 2, 5]]
