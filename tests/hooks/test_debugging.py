"""The debug presets, and a user's own hooks."""

import pytest

from tests.harness import TINY

FAULTS = """
    import dataclasses
    import keras, numpy as np, tensorflow as tf
    from runner.core.source import Context
    from runner.data.digits import digits

    def with_a_nan(**settings):
        intact = digits(Context(), **settings)
        spoiled = intact.rows["train"][700]

        def fetch(rows):
            batch = intact.fetch(rows)
            batch["inputs"][rows == spoiled, 3, 3] = np.nan
            return batch

        print("spoiled", spoiled)
        return dataclasses.replace(intact, fetch=fetch)

    class Fault(keras.layers.Layer):
        def __init__(self, kind, **options):
            super().__init__(**options)
            self.kind = kind

        def call(self, x):
            if self.kind == "stop" and tf.executing_eagerly():
                breakpoint()
            if self.kind == "log":
                return tf.math.log(x + 3.0)
            return tf.sqrt(x * x * 0.0) if self.kind == "root" else x

    def net(spec, kind, **unused):
        inputs = keras.Input(spec.input_shape)
        x = keras.layers.Dense(16)(keras.layers.Flatten()(inputs))
        x = keras.Sequential([Fault(kind, name="planted"), keras.layers.Dropout(0.1)])(x)
        return keras.Model(inputs, keras.layers.Dense(spec.outputs)(x))
"""


@pytest.fixture
def faulty(project):
    project.write("faults.py", FAULTS)
    return project


@pytest.mark.slow
def test_eager_runs_the_same_step_and_stops_at_a_breakpoint(faulty):
    words = ("model._target_=faults.net", "train.steps=2", "train.l2=0.1", "train.micro_batches=2")
    graph, eager = (
        faulty.train(*words, "+model.kind=none", *mode) for mode in ([], ["debug=eager"])
    )
    assert eager.result["metrics"]["train/loss"] == pytest.approx(
        graph.result["metrics"]["train/loss"], rel=1e-6
    )
    answers = "p 'seen', x.numpy().shape\n" + "c\n" * 99
    done = faulty("tracking.mode=offline", *words, "+model.kind=stop", "debug=eager", stdin=answers)
    assert "('seen', (32, 16))" in done.out


@pytest.mark.slow
def test_quick_tries_everything_and_records_nothing(faulty):
    done = faulty("debug=quick", "model._target_=faults.net", "+model.kind=none")
    assert "saving and loading all work" in done.err
    assert (done.out, faulty.home.exists()) == ("", False)
    assert "not finite" in faulty("debug=quick", "optimizer.lr=1e30", code=5).err


@pytest.mark.slow
def test_overfit_learns_one_batch_and_not_the_data(project):
    metrics = project.train("debug=overfit", "train.batch_size=8", "train.steps=300").result[
        "metrics"
    ]
    assert metrics["train/loss"] < 0.01
    assert metrics["val/loss"] > 1


HOOKS = """
    import numpy as np
    from trialrun import Stop

    class Counter:
        metrics = ["mine/calls"]

        def __init__(self, most):
            self.most, self.seen = most, np.zeros(0)

        def __call__(self, report):
            self.seen = np.append(self.seen, report.step)
            report.metrics["mine/calls"] = len(self.seen)
            report.metrics["mine/top@1_per_token"] = report.model.get_weights()[0].max()
            return Stop("counted enough") if len(self.seen) == self.most else None

        def get_state(self):
            return {"seen": self.seen}

        def set_state(self, state):
            self.seen = state["seen"]

    def doubler():
        def hook(report):
            if "val/loss" in report.metrics:
                report.metrics["mine/double"] = 2 * report.metrics["val/loss"]
        return hook

    class Unsavable(Counter):
        def get_state(self):
            return {"seen": {1, 2}}
"""


def test_a_users_hook_logs_remembers_and_stops(project):
    project.write("mine.py", HOOKS)
    counter = ("hooks.count._target_=mine.Counter", "hooks.count.most=5", "hooks.count.every=7")
    run = project.train(*TINY, *counter, "hooks.twice._target_=mine.doubler", "train.stop_at=23")
    project("resume", run.id)
    assert run.curve("mine/calls") == [(7, 1), (14, 2), (21, 3), (28, 4), (35, 5)]
    assert (run.result["status"], run.result["reason"]) == ("stopped_early", "counted enough")
    assert [step for step, _ in run.curve("val/loss")] == [20, 35]
    assert run.curve("mine/double") == [(step, 2 * loss) for step, loss in run.curve("val/loss")]
    assert run.result["best"] == {"step": 35, "value": run.curve("val/loss")[-1][1]}
    assert "test/accuracy" in run.curves


@pytest.mark.slow
def test_a_hooks_metric_can_be_the_objective(project):
    project.write("mine.py", HOOKS)
    hooks = "hooks=[{_target_:mine.Counter,most:99,every:9}]"
    run = project.train(*TINY, hooks, "objective.metric=mine/calls", "objective.mode=min")
    assert run.result["best"] == {"step": 9, "value": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("hooks.a._target_=mine.Counter", "needs most"),
        ("hooks.a._target_=mine.Unsavable hooks.a.most=1", "cannot hold a set"),
        ("hooks.a._target_=collections.Counter", "must return a hook"),
        ("hooks.a.every=5", "hooks.a._target_ is missing"),
        ("diagnostics.profile=[5,3]", "first step and then the last"),
    ],
)
def test_a_bad_hook_is_refused_before_training(project, words, expected):
    project.write("mine.py", HOOKS)
    assert expected in project(*words.split(), code=2).err
    assert not project.home.exists()


def test_a_hook_that_raises_leaves_a_true_record(project):
    project.write("mine.py", "def hook(): return lambda report: {20: None, 40: None}[report.step]")
    run = project.train(*TINY, "hooks.a._target_=mine.hook", code=1)
    assert (run.result["status"], run.result["step"], run.result["best"]["step"]) == (
        "failed",
        50,
        40,
    )
