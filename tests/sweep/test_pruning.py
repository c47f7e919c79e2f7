"""What the pruners and the search decide, over curves that are replayed and not trained."""

import math
import random
import shutil
import statistics
from contextlib import suppress
from dataclasses import replace

import pytest

from benchmarks.replay import Replay
from runner.errors import ConfigError
from runner.store.folder import Folder
from runner.sweep.preflight import Preflight
from runner.sweep.prior import with_prior
from runner.sweep.ranking import Leaderboard
from runner.sweep.results import findings
from tests.sweep.test_plans import preflight


def flat(value, length=8):
    return [value] * length


def grid(path, curves, words="sweep.prune=asha", workers=1, **plan):
    """A config for each curve. With seeds, a curve for each seed stands in its place."""

    def curve_of(trial):
        tree = trial.config().tree
        values = curves[tree["model"]["which"]]
        return dict(enumerate(values[tree["seed"]] if "seed=" in words else values, 1))

    found = preflight(f"+model.which=range({len(curves)}) {words}")
    return Replay(curve_of, workers).sweep(
        path / "sweep", Preflight.of(replace(found.plan, **plan))
    )


def endings(table):
    return [(str(trial.status), trial.step) for trial in table.trials]


@pytest.mark.parametrize("workers", [1, 3])
def test_one_lucky_early_trial_does_not_end_the_others(tmp_path, workers):
    late = [0.5, 0.5, *flat(0.1, 6)]
    table = grid(
        tmp_path, [flat(0.3), flat(0.9), late, flat(0.8), flat(0.7), flat(0.6)], workers=workers
    )
    assert endings(table) == [("pruned", 6), ("pruned", 2), ("finished", 8), *[("pruned", 2)] * 3]


@pytest.mark.parametrize("rule", ["asha", "median"])
def test_a_trial_is_judged_by_its_best_value_so_far(tmp_path, rule):
    table = grid(
        tmp_path, [*[flat(0.5)] * 5, [0.1, *flat(0.9, 7)], flat(0.6)], f"sweep.prune={rule}"
    )
    assert endings(table)[5:] == [("finished", 8), ("pruned", 2)]


def test_asha_judges_a_config_by_the_mean_of_its_seeds(tmp_path):
    curves = [(flat(0.1), flat(0.9)), (flat(0.4), flat(0.2))]
    table = grid(tmp_path, curves, "sweep.prune=asha seed=0,1")
    assert endings(table) == [*[("pruned", 2)] * 2, *[("finished", 8)] * 2]


def test_the_median_compares_the_same_seeds_and_the_board_explains_itself(tmp_path):
    usual = (flat(0.9), flat(0.3))  # The first seed is the harder, for every config.
    curves = [*[usual] * 5, (flat(0.8), flat(0.35)), (flat(0.2), flat(2)), (flat(1), flat(0))]
    table = grid(tmp_path, curves, "sweep.prune=median seed=0,1")
    assert endings(table)[10:] == [
        *[("finished", 8)] * 3,
        *[("pruned", 2)] * 2,
        ("pruned", 0),
    ]
    board = Leaderboard(table)
    assert "#7 has a better score than the winner, but 1 of its 2 trials" in board.verdict()
    assert [row.rank for row in board.rows() if row.note] == [7]


def test_a_leader_that_diverges_gives_its_place_to_the_next(tmp_path):
    table = grid(tmp_path, [flat(0.5), [0.1, 0.1, 0.1, math.nan], flat(0.6)])
    assert endings(table) == [("finished", 8), ("diverged", 4), ("pruned", 2)]


def test_a_trial_that_was_never_promoted_may_be_when_the_sweep_grows(tmp_path):
    curves = [flat(0.2), [0.3, 0.3, *flat(0.1, 6)], flat(0.8), flat(0.9)]
    assert endings(grid(tmp_path, curves[:3]))[1] == ("pruned", 2)
    assert endings(grid(tmp_path, curves))[:2] == [("finished", 8)] * 2


def bowl(trial):
    """Noisy curves, whose best rate is 0.01."""
    settings = trial.config().settings
    distance = abs(math.log10(settings.optimizer.lr) + 2)
    noise = random.Random(f"{settings.optimizer.lr} {settings.seed}")
    return {step: distance + noise.random() / step for step in range(1, 9)}


def outcome(table):
    return [(trial.label, trial.status, trial.step, trial.scores) for trial in table.trials]


class KilledError(Exception):
    pass


@pytest.mark.parametrize(
    "words",
    [
        "sweep.prune=asha",
        pytest.param("sweep.prune=asha seed=0,1", marks=pytest.mark.slow),
        pytest.param("sweep.prune=median seed=0,1", marks=pytest.mark.slow),
    ],
)
def test_a_search_that_is_killed_at_every_few_writes_ends_the_same(tmp_path, monkeypatch, words):
    search = preflight(f"sweep=tpe sweep.trials=8 sweep.random_trials=3 {words}")
    unbroken = outcome(Replay(bowl).sweep(tmp_path / "unbroken", search))
    assert {status for _, status, _, _ in unbroken} == {"finished", "pruned"}
    draws, launcher, left = random.Random(0), Replay(bowl), 0

    def dying(write):
        def written(*arguments, **keywords):
            nonlocal left
            if (left := left - 1) < 0:
                raise KilledError
            return write(*arguments, **keywords)

        return written

    for name in ("update", "request"):
        monkeypatch.setattr(Folder, name, dying(getattr(Folder, name)))
    for kills in range(60):
        left = draws.randint(3, 14)
        with suppress(KilledError):
            assert outcome(launcher.sweep(tmp_path / "killed", search)) == unbroken
            assert kills > 3
            return
    pytest.fail("it makes no progress")


def test_the_config_as_it_stands_comes_first_and_is_never_pruned(tmp_path):
    table = Replay(bowl).sweep(
        tmp_path / "a", preflight("sweep=random sweep.trials=6 sweep.prune=asha")
    )
    assert (table.baseline.point["optimizer.lr"], endings(table)[0]) == (0.001, ("finished", 8))
    gain = table.baseline.mean() - Leaderboard(table).leader.mean()
    assert findings(Leaderboard(table))["gain"].startswith(f"{gain:.4g} (")

    level = Replay(lambda trial: {1: 0.5}).sweep(
        tmp_path / "b", preflight("sweep=tpe sweep.trials=3")
    )
    assert findings(Leaderboard(level))["gain"].startswith("nothing")


@pytest.mark.parametrize(
    ("rates", "edge"),
    [("1e-4,1e-3,3e-3", "high"), ("1e-3,1e-2,1", None), ("range(0.03,9,3)", "low"), ("1,3", None)],
)
def test_a_best_value_at_the_edge_of_its_range_is_pointed_out(tmp_path, rates, edge):
    search = preflight(f"sweep=random sweep.trials={rates.count(',') + 2} optimizer.lr={rates}")
    found = findings(Leaderboard(Replay(bowl).sweep(tmp_path / "sweep", search)))
    assert f"at the {edge} edge of {rates}" in found["edge"] if edge else "edge" not in found


def continued(home, words):
    found = preflight(f"home={home} sweep=tpe sweep.from=earlier {words}")
    return Preflight.of(with_prior(found.plan, found.config.settings))


def test_a_search_starts_from_an_earlier_ones_results_in_a_changed_space(tmp_path):
    rates = "optimizer.lr=1e-6,1e-5,3e-5,1e-4,3e-4,1e-3,3e-3,1e-2,3e-2,0.1,0.3,1,3"
    Replay(bowl).sweep(tmp_path / "digits/earlier", preflight(rates))
    space = "optimizer.lr=tag(log,interval(1e-5,3)) model.dropout=interval(0,0.5)"
    search, above = continued(tmp_path, f"sweep.trials=8 {space}"), "optimizer.lr=interval(0.2,9)"
    assert len(search.plan.prior["results"]) == 12
    assert continued(tmp_path, above).plan.prior["best"] == {"optimizer.lr": 0.2}
    few = continued(tmp_path, "optimizer.lr=0.01,0.1,0.5")
    with pytest.raises(ConfigError, match="another objective"):
        continued(tmp_path, "objective.metric=val/accuracy")
    shutil.rmtree(tmp_path / "digits/earlier")

    _, first, *drawn = Replay(bowl).sweep(tmp_path / "later", search).candidates.values()
    assert first.point == {"optimizer.lr": 0.01, "model.dropout": 0}
    misses = [abs(math.log10(one.point["optimizer.lr"]) + 2) for one in drawn]
    assert statistics.median(misses) < 0.7  # For random draws, it would be 1.4 decades.
    tried = Replay(bowl).sweep(tmp_path / "few", few).candidates.values()
    assert [one.point["optimizer.lr"] for one in tried] == [0.001, 0.01, 0.5]


@pytest.mark.slow
def test_a_search_never_draws_what_its_conditions_make_the_same(tmp_path):
    when = "sweep.when={model.width2:{model.depth:[2,3]}}"
    search = preflight(f"sweep=tpe sweep.random_trials=2 +model.depth=1,2 +model.width2=8,9 {when}")
    tried = Replay(bowl).sweep(tmp_path / "sweep", search).candidates.values()
    assert sorted(tuple(one.point.values()) for one in tried) == [(), (1,), (2, 8), (2, 9)]
