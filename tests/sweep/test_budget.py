"""A search's budget, its deadline and its confirmation, over curves that are replayed."""

import itertools
import math
import random
import statistics
from contextlib import suppress
from types import SimpleNamespace

import pytest
from scipy import stats

from benchmarks import replay
from benchmarks.false_gains import CONFIGS, WORDS, is_claimed, simulate
from benchmarks.replay import Replay, plan_search
from runner.config.overrides import parse_overrides
from runner.core.status import Status
from runner.ensembles.refit import require_clear_winner
from runner.errors import ConfigError
from runner.store import folder, result
from runner.store.folder import Folder, SweepFolder
from runner.sweep import deadline, driver, scheduler
from runner.sweep.budget import Budget
from runner.sweep.confirmation import Confirmation, require_room
from runner.sweep.ranking import Leaderboard
from runner.sweep.results import findings, summary_rows
from runner.sweep.trial_table import Candidate, Trial, TrialTable, read_plan
from tests.sweep.test_plans import COMPOSER, preflight
from tests.sweep.test_pruning import KilledError, bowl, outcome

RATES = "sweep=random optimizer.lr=tag(log,interval(1e-4,1))"
LENGTH = 8


def search(path, words, curve_of=bowl, workers=1):
    return Replay(curve_of, workers).sweep(path / "sweep", preflight(words))


def resume(launcher, path, words):
    sweep, overrides = SweepFolder(path), parse_overrides(words.split(), sweeping=True)
    trials = map(sweep.trial, sweep.trial_numbers())
    found = driver.amend_for_resume(read_plan(sweep), COMPOSER, overrides, trials)
    table = TrialTable(sweep, found.plan, found.config.settings.objective.all)
    return launcher.sweep(path, driver.with_new_budget(sweep, found, table))


def spent(table):
    return sum(trial.step for trial in table.trials) / LENGTH


def test_a_config_outside_the_ranges_is_the_reference_and_cannot_win(tmp_path):
    words = "sweep=random sweep.trials=3 sweep.prune=asha optimizer.lr=interval(1,9)"
    board = Leaderboard(table := search(tmp_path, words))
    assert table.trials[0].folder.config().settings.optimizer.lr == 0.001
    assert table.baseline.mean() < board.leader.mean()
    assert "outside the ranges" in board.verdict()
    assert (board.gain.is_real, board.gain.value < 0) == (None, True)
    sweep, own = SweepFolder(tmp_path / "sweep"), table.trials[0].folder.ref
    rows = summary_rows(sweep, board)
    assert (own in rows["better"], f"rerun {own}" in rows["repeat"]) == (True, True)
    with pytest.raises(ConfigError, match=f"Refit {own} for yours"):
        require_clear_winner(sweep, board.best_trial(board.leader).folder)


def test_seeds_that_change_no_score_confirm_nothing(tmp_path):
    def luck(trial):
        return {1: float(trial.config().settings.optimizer.lr == 0.001)}

    words = "sweep=random sweep.trials=2 sweep.confirm=2 optimizer.lr=interval(0,1)"
    board = Leaderboard(search(tmp_path, words, luck))
    assert (board.gain.value, board.gain.is_real, board.gain.low) == (1, None, None)
    assert "changed no score" in findings(board)["gain"]


def test_a_tie_points_to_no_edge(tmp_path):
    words = "sweep=random sweep.trials=3 optimizer.lr=0.001,0.01,0.1"
    assert "edge" not in findings(Leaderboard(search(tmp_path, words, lambda _: {1: 0.5})))


def test_the_reference_has_the_users_own_option_of_a_swept_group(tmp_path):
    table = search(tmp_path, "sweep=random sweep.trials=3 optimizer=sgd,rmsprop")
    first, *others = (one.folder.config().tree["choices"]["optimizer"] for one in table.trials)
    assert (first, sorted(others)) == ("adam", ["rmsprop", "sgd"])


def test_a_value_that_the_code_supplies_is_not_tried_twice_nor_taken_for_our_default():
    words = ["sweep=random", "model=custom", "model._target_=a.b", "optimizer.lr=0.001,0.01"]
    table = Replay(bowl).rank(plan_search(words, {"optimizer.lr": 0.01})).table
    assert [one.point for one in table.candidates.values()] == [{}, {"optimizer.lr": 0.001}]
    assert table.may_win(table.baseline)


def rough(trial):
    """Some diverge, and some stop early."""
    curve, draw = bowl(trial), random.Random(str(trial.config().settings.optimizer.lr)).random()
    if trial.path.name != "0" and draw < 0.2:
        return {1: curve[1], 2: math.nan}
    return dict(list(curve.items())[: 5 if draw > 0.8 else LENGTH])


@pytest.mark.parametrize(
    ("words", "workers"),
    [
        ("sweep.confirm=0", 3),
        pytest.param("seed=0,1", 2, marks=pytest.mark.slow),
        pytest.param("sweep.prune=median sweep.confirm=0", 2, marks=pytest.mark.slow),
        pytest.param("sweep.prune=null", 1, marks=pytest.mark.slow),
    ],
)
def test_a_budget_is_used_and_never_exceeded(tmp_path, words, workers):
    table = search(tmp_path, f"{RATES} sweep.budget=9 {words}", rough, workers)
    assert 6 <= spent(table) <= 9
    assert table.has_finished(Leaderboard(table).challenger)


@pytest.mark.slow
def test_a_script_that_starts_again_at_each_rung_pays_for_that(tmp_path):
    found = preflight(f"{RATES} sweep.budget=8 sweep.confirm=0")
    plain = Replay(bowl).sweep(tmp_path / "plain", found)
    launcher = Replay(bowl)
    found.plan.bases[0]["script"] = {}
    table = launcher.sweep(tmp_path / "script", found)
    again = sum(rung for one in table.trials[1:] for rung in (2, 6) if rung < one.step) / LENGTH
    assert spent(table) + again <= 8 < spent(plain) + again


@pytest.mark.slow
def test_a_killed_search_with_a_budget_resumes_to_the_same_trials(tmp_path, monkeypatch):
    found = preflight("sweep=tpe sweep.random_trials=3 sweep.budget=10")
    unbroken = Replay(bowl).sweep(tmp_path / "unbroken", found)
    assert unbroken.count_confirmations() >= 4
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
        left = draws.randint(3, 12)
        with suppress(KilledError):
            killed = launcher.sweep(tmp_path / "killed", found)
            assert outcome(killed) == outcome(unbroken)
            assert (Leaderboard(killed).gain, kills > 3) == (Leaderboard(unbroken).gain, True)
            return
    pytest.fail("it makes no progress")


@pytest.mark.slow
def test_a_resume_raises_the_budget_and_confirms_again_within_it(tmp_path):
    launcher, path = Replay(bowl), tmp_path / "sweep"
    before = outcome(launcher.sweep(path, preflight(f"{RATES} sweep.budget=7")))
    assert outcome(resume(launcher, path, "")) == before
    for words in ("sweep.budget=5", "seed=0,1"):
        with pytest.raises(ConfigError, match="Raise it"):
            resume(launcher, path, words)
    table = resume(launcher, path, "sweep.budget=16")
    assert 11 < spent(table) <= 16
    assert Leaderboard(table).gain.seeds >= 2


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("seed=0,1 sweep.budget=5", "sweep.budget is for a search"),
        ("sweep.around=optimizer.lr", "sweep.around is for a search"),
        ("sweep=tpe sweep.confirm=1", "One seed gives no interval"),
        ("sweep=tpe sweep.budget=7 sweep.confirm=3", "take 8 trainings"),
    ],
)
def test_limits_that_cannot_be_met_are_refused(words, expected):
    with pytest.raises(ConfigError, match=expected):  # noqa: PT012
        found = preflight(words)
        require_room(found.plan, found.settings)


@pytest.mark.slow
@pytest.mark.parametrize("prune", ["asha", "null"])
def test_a_deadline_leaves_time_to_train_the_best_in_full_and_to_confirm(
    tmp_path, monkeypatch, prune
):
    now = [0.0]
    clock = SimpleNamespace(monotonic=lambda: now[0], time=lambda: now[0])
    for module in (deadline, scheduler, folder, result):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(replay, "monotonic", clock.monotonic)
    monkeypatch.setattr(folder, "_PROCESS_BEGAN", 0.0)
    launcher, answers = Replay(bowl), Replay.answers

    def tick(timeout):
        now[0] += 1
        return answers(launcher, timeout)

    launcher.answers = tick
    words = f"{RATES} sweep.max_minutes=3 sweep.workers=1 sweep.prune={prune}"
    board = Leaderboard(table := launcher.sweep(tmp_path / "sweep", preflight(words)))
    assert 140 < now[0] <= 180
    assert all(trial.is_settled for trial in table.trials)
    assert (board.leader is board.challenger, board.gain.seeds >= 3) == (True, True)


def test_the_gain_comes_from_seeds_that_did_not_choose_the_winner(tmp_path):
    words = f"{RATES} sweep.trials=4 sweep.confirm=3 data.folds=2 data.fold=0,1"
    board = Leaderboard(table := search(tmp_path, words, lambda one: {1: bowl(one)[1]}, 2))
    assert [{one.repeat.seed for one in of.confirmations} for of in board.finalists].count(
        {1000}
    ) == 2
    before, after = (
        [one.scores[0] for one in of.confirmations if one.repeat.seed > 1000 and one.repeat.fold]
        for of in (table.baseline, board.challenger)
    )
    assert board.gain.value == pytest.approx(statistics.fmean(before) - statistics.fmean(after))
    interval = stats.ttest_ind(before, after).confidence_interval()
    assert (board.gain.low, board.gain.high) == pytest.approx(tuple(interval))
    assert board.gain.is_real == (interval.low > 0)
    assert "3 fresh seeds" in findings(board)["gain"]


def test_a_winner_by_luck_is_found_out(tmp_path):
    def lucky(trial):
        return {1: 0.1 if trial.path.name == "1" else 1 + trial.config().tree["seed"] % 2 / 10}

    board = Leaderboard(search(tmp_path, f"{RATES} sweep.trials=2 sweep.confirm=2", lucky))
    assert (board.gain.is_real, board.gain.value) == (False, 0)
    assert "keep the present config" in board.verdict()


def test_a_winner_that_is_behind_under_fresh_seeds_gives_way_to_the_users_config(tmp_path):
    def lucky(trial):
        settings = trial.config().settings
        score = 1 if settings.optimizer.lr == 0.001 else 1.5
        return {1: 0.1 if trial.path.name == "1" else score + settings.seed % 2 / 10}

    board = Leaderboard(search(tmp_path, f"{RATES} sweep.trials=2 sweep.confirm=2", lucky))
    assert (board.leader, board.gain.value) == (board.table.baseline, pytest.approx(-0.5))
    assert "#2 has a better score than the winner, but fresh seeds" in board.verdict()


def test_a_search_with_no_room_for_another_config_does_not_say_that_none_is_better(tmp_path):
    board = Leaderboard(search(tmp_path, f"{RATES} sweep.trials=1"))
    assert findings(board)["gain"].startswith("not known, since only")


def test_a_budget_promotes_no_more_than_a_third_though_each_new_config_leads(tmp_path):
    def improving(trial):
        return dict.fromkeys(range(1, 7), 1 / (1 + int(trial.path.name)))

    table = search(tmp_path, f"{RATES} sweep.budget=7 sweep.confirm=0", improving)
    # A third of those at the rung, and the one that the end of the search promotes.
    assert table.counts()["finished"] <= len(table.trials) // 3 + 1
    assert Leaderboard(table).leader is table.trials[-1].candidate


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "luck"), [(0, 0), (0, 3), (3, 0)])
def test_of_200_simulated_searches_few_claim_a_false_gain_and_most_find_a_real_one(
    tmp_path, gain, luck
):
    """Its trials write nothing, for speed. `benchmarks.false_gains` runs the whole scheduler."""
    found, claims, empty = plan_search(WORDS, {"model.which": 0}), 0, SweepFolder(tmp_path)
    plan, objectives = found.plan, found.config.settings.objective.all
    points = [plan.baseline, *({"model.which": which} for which in range(1, CONFIGS))]
    digests = list(map(plan.digest, points))
    for number in range(200):
        table, configs = TrialTable(empty, plan, objectives), []
        for digest, point in zip(digests, points, strict=True):
            configs.append(table.candidates.setdefault(digest, Candidate(point, point)))
        limits = Budget(table, found.settings), deadline.Deadline(table, found.settings, 0, 1)
        confirming = iter(Confirmation(table, found.settings, *limits).find_next, None)
        searched = [(config, plan.repeats[0]) for config in configs]
        for config, repeat in itertools.chain(searched, confirming):
            score, noise = simulate(number, configs.index(config), repeat.seed, gain, luck)
            trial = Trial(len(table.trials), empty, repeat, config, bool(config.trials))
            trial.status, trial.scores, trial.split_noise = Status.FINISHED, [score], noise
            table.add(trial)
        claims += is_claimed(Leaderboard(table), number, gain)
    assert claims >= 160 if gain else claims <= 10


def test_a_resume_that_lists_fewer_values_drops_the_points_that_have_not_started(tmp_path):
    def first_only(trial):
        if trial.path.name != "0":
            raise KilledError
        return {1: 0.5}

    with pytest.raises(KilledError):
        search(tmp_path, "optimizer.lr=1,2,3,4 seed=0,1,2", first_only)
    table = resume(Replay(lambda trial: {1: 0.5}), tmp_path / "sweep", "optimizer.lr=3 seed=0")
    assert [trial.label for trial in table.trials] == [
        f"optimizer.lr={rate} seed={seed}" for rate in (1, 3) for seed in (0, 1)
    ]
