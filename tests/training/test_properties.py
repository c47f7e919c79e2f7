"""What must hold for any schedule, and for a resume at any step."""

import itertools
import math
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.compose import Composer
from runner.config.config import single_run
from runner.core.signals import Signals
from runner.core.status import Status, Stop
from runner.store.folder import Folder
from runner.store.provenance import observe_provenance
from runner.training import schedules
from tests.harness import Run


@given(st.integers(1, 60), st.integers(0, 20), st.floats(0, 1), st.floats(0.1, 4), st.booleans())
def test_a_rate_rises_through_its_warm_up_and_then_only_falls(length, warmup, end, power, stairs):
    timeline, unset = (
        schedules.Timeline(warmup + length, 7, warmup),
        dict.fromkeys(["steps", "epochs"]),
    )
    for schedule, last in (
        (schedules.cosine(timeline, end_factor=end, **unset), end),
        (schedules.polynomial(timeline, power=power, end_factor=end, cycle=False, **unset), end),
        (schedules.exponential(timeline, rate=0.5, staircase=stairs, **unset), None),
    ):
        rates = list(map(schedules.with_warmup(schedule, warmup), range(timeline.total + 5)))
        assert all(0 < first <= second + 1e-12 for first, second in pairwise(rates[: warmup + 1]))
        assert math.isclose(rates[warmup], 1)
        assert all(first >= second >= 0 for first, second in pairwise(rates[warmup:]))
        assert last is None or rates[timeline.total :] == pytest.approx([last] * 5)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Trains a folder up to a step. Its two engines take turns, so a resume inherits nothing."""
    from runner.run.build import build
    from runner.run.session import Session

    words = "model.widths=[8] model.dropout=0.3 train.ema=0.9 decay=cosine train.batch_size=256"
    words += " train.steps=12 train.log_every=1 train.eval_every=5 diagnostics.pictures=false"
    config = single_run(Composer(), [*words.split(), "backend.xla=false"])
    builds = [build(config, is_at_start=True) for _ in range(2)]
    start, turns, origin = (
        builds[0].trainer.get_state(),
        itertools.cycle(builds),
        observe_provenance(),
    )

    def train(*pauses):
        path = tmp_path_factory.mktemp("resumed") / "run"
        with Folder.create(path, builds[0].config, [], origin) as folder:
            for pause in (*pauses, None):
                (built := next(turns)).trainer.set_state(start)

                def watcher(report, pause=pause):
                    return Stop("paused", Status.PAUSED) if report.step == pause else None

                assert Session(folder, built).run(Signals(), watcher).step == (pause or 12)
        run = Run(path)
        return run.digest, run.result["best"], run.results_of_training

    return train, train()


@settings(max_examples=6)
@given(st.sets(st.integers(1, 11), min_size=1, max_size=4))
def test_a_run_resumed_at_any_steps_ends_as_an_unbroken_one(train, pauses):
    resumed, unbroken = train
    assert resumed(*sorted(pauses)) == unbroken
