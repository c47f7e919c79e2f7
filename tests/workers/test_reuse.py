"""Whatever a user's code does, a trial in a used worker has the bits of the same run alone."""

import pytest

from runner.sweep.routing import graph_key, order_by_affinity
from runner.workers.launchers import CacheAffinity

NETS = """
    import os
    import keras, numpy as np, tensorflow as tf
    {top}

    class Times(keras.Layer):
        def __init__(self, factor, **options):
            super().__init__(**options)
            self.factor = factor

        def call(self, x):
            return x * self.factor

    class Noise(keras.Layer):
        def call(self, x):
            return x + tf.random.normal(tf.shape(x), stddev=0.1)

    def data():
        with open("calls", "a") as file:
            file.write("called ")
        x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
        {in_data}
        return x, x[:, :3].argmax(-1)

    def net(number):
        print("in process", os.getpid())
        return keras.Sequential([keras.Input((4,)), {layer}, keras.layers.Dense(3)])
"""
DRAWN = "keras.layers.Dense(4, bias_initializer=keras.initializers.Constant(float({})))"
WORDS = (
    *("data=custom", "data._target_=nets.data", "model=custom", "model._target_=nets.net"),
    *("name=digits", "train.steps=6", "backend.threads=1"),
)
# The code, and whether all the trials can run in one process.
CASES = {
    "stock layers": ({"layer": "keras.layers.Dropout(number)"}, True),
    "a constant in a layer": ({"layer": "Times(number)"}, True),
    "tf.random in a layer": ({"layer": "Noise()"}, True),
    "tf.random in the function": ({"layer": DRAWN.format("tf.random.normal([])")}, True),
    "a generator in the module": (
        {"top": "rng = np.random.default_rng(0)", "layer": DRAWN.format("rng.normal()")},
        False,
    ),
    "a layer in the module": (
        {"top": "shared = keras.layers.BatchNormalization()", "layer": "shared"},
        False,
    ),
    "a seed at import, and a value from the data": (
        {
            "top": "keras.utils.set_random_seed(5); seen = []",
            "in_data": "seen.append(x.max())",
            "layer": DRAWN.format("sum(seen)"),
        },
        True,
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_trials_have_the_digests_of_runs_alone(project, case):
    code, shares_a_process = CASES[case]
    project.write("nets.py", NETS.format(**{"top": "", "in_data": ""} | code))
    sweep = project.sweep(*WORDS, "model.number=0.2,0.4", "sweep.workers=1")
    logs = [(trial.path / "run.log").read_text() for trial in sweep.trials]
    processes = {log.partition("in process ")[2].split()[0] for log in logs}
    assert len(processes) == (1 if shares_a_process else 2)
    if "top" not in code:
        assert (project.path / "calls").read_text() == "called "

    assert sweep.trials[1].digest == project.train(*WORDS, "model.number=0.4").digest


def test_each_worker_stays_with_a_graph_until_it_must_help_another():
    points = [
        {"model.dropout": rate, "model.width": width} for rate in (0.1, 0.2) for width in "abc"
    ]
    had, order = [set(), set()], []

    def affinity(key):
        if key in had[len(order) % 2]:
            return CacheAffinity.IDLE_WORKER
        return CacheAffinity.BUSY_WORKER if key in set.union(*had) else CacheAffinity.NONE

    for point in order_by_affinity(((graph_key(point), point) for point in points), affinity):
        had[len(order) % 2].add(graph_key(point))
        order.append(point["model.width"])
    assert "".join(order) == "ababcc"


@pytest.mark.slow
def test_routed_trials_are_numbered_in_the_grids_order(project):
    sweep = project.sweep(
        "model.dropout=0.1,0.2", "model.widths=[4],[5]", "train.steps=4", "sweep.workers=2"
    )
    rows = [(row["model.dropout"], row["model.widths"]) for row in sweep.table]
    assert rows == [("0.1", "[4]"), ("0.1", "[5]"), ("0.2", "[4]"), ("0.2", "[5]")]
    assert [trial.id for trial in sweep.trials] == list("0123")
