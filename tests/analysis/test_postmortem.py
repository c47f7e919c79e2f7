"""A postmortem names what made a run diverge."""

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
LOG = ("model._target_=faults.net", "+model.kind=log", "optimizer.lr=0.003")


@pytest.fixture
def faulty(project):
    project.write("faults.py", FAULTS)
    return project


def postmortem(project, *words):
    done = project("tracking.mode=offline", "diagnostics.pictures=false", *words, code=5)
    run = project.run(done.id)
    before = {file: file.stat().st_mtime_ns for file in run.path.rglob("*")}
    findings = project("postmortem", run.id, "--json").json
    assert f"step {findings['step']} was not finite" in done.err
    assert f"postmortem {run.id}" in done.err
    assert {file: file.stat().st_mtime_ns for file in run.path.rglob("*")} == before
    return done, findings


@pytest.mark.slow
def test_a_nan_in_one_example_is_named(faulty):
    done, findings = postmortem(faulty, "data._target_=faults.with_a_nan")
    spoiled = int(done.err.partition("spoiled ")[2].split()[0])
    assert (findings["cause"], findings["bad_examples"]) == ("data", {"inputs": [spoiled]})
    assert f"the inputs of example {spoiled} " in faulty("postmortem", "last").out


@pytest.mark.slow
def test_the_log_of_a_negative_number_is_named(faulty):
    _, findings = postmortem(faulty, *LOG, "checkpoint.every=4")
    culprit, step = findings["culprit"], findings["step"]
    assert (findings["cause"], culprit["layer"], culprit["what"]) == ("layer", "planted", "output")
    assert culprit["input_range"][0] < -3
    assert [moment["step"] for moment in findings["lead_up"]] == list(range(step - 9, step + 1))

    done = faulty("rerun", "last", "debug=numerics", code=5)
    line = FAULTS.lstrip("\n").splitlines().index("                return tf.math.log(x + 3.0)") + 1
    assert f"at step {step}, the op Log" in done.err
    assert f"faults.py, line {line}" in done.err


@pytest.mark.slow
def test_a_bad_gradient_is_traced_to_its_layer(faulty):
    _, findings = postmortem(faulty, "model._target_=faults.net", "+model.kind=root")
    assert (findings["step"], findings["culprit"]["layer"], findings["culprit"]["what"]) == (
        1,
        "planted",
        "gradient",
    )


@pytest.mark.parametrize("words", ["optimizer=sgd optimizer.lr=1e4", "optimizer.lr=1e20"])
@pytest.mark.slow
def test_a_rate_far_too_high_is_named(project, words):
    _, findings = postmortem(project, *words.split())
    assert (findings["cause"], findings["bad_examples"]) == ("rate", {})
    assert "learning rate is too high" in project("postmortem", "last").out


@pytest.mark.slow
def test_a_healthy_run_has_no_postmortem_and_passes_the_numerics_checks(project):
    run = project.train(
        *TINY, "train.steps=3", "debug=numerics", "train.clip_norm=1", "train.ema=0.9"
    )
    assert "has not diverged" in project("postmortem", run.id, code=2).err
