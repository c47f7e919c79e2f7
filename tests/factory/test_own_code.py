"""The user's own models, sources, tasks, optimizers, schedules and YAML."""

import codecs

import keras
import numpy as np
import pytest

import trialrun
from models.keras_application import keras_application
from runner.artifacts.tensors import tensors_at

NETS = """
    import keras
    import numpy as np

    class Shift(keras.Layer):
        '''It has state, and an argument that Keras cannot write down.'''

        def __init__(self, start):
            super().__init__()
            self.start = start

        def build(self, shape):
            self.mean = self.add_weight(shape[-1:], "zeros", trainable=False, name="mean")

        def call(self, inputs, training=False):
            if training:
                self.mean.assign(0.9 * self.mean + 0.1 * keras.ops.mean(inputs, 0))
            return inputs - self.mean - self.start

    class Subclassed(keras.Model):
        def __init__(self, spec, width: int):
            super().__init__()
            self.shift, self.drop = Shift(np.float32([0.5])), keras.layers.Dropout(0.2)
            self.hidden = keras.layers.Dense(width, "relu")
            self.out = keras.layers.Dense(spec.outputs)

        def call(self, inputs, training=False):
            flat = self.shift(keras.ops.reshape(inputs, (-1, 64)), training=training)
            return self.out(self.drop(self.hidden(flat), training=training))

    def plain(ending=None, units=10):
        return keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(units, ending)])
"""
CUSTOM = ("model=custom", "train.steps=20")


@pytest.fixture
def mine(project):
    project.write("own_nets.py", NETS)
    return project


@pytest.mark.slow
def test_a_subclassed_model_with_its_own_layer_resumes_and_travels(mine):
    words = (*CUSTOM, "model._target_=own_nets.Subclassed", "model.width=8")
    unbroken = mine.train(*words)
    paused = mine.train(*words, "train.stop_at=7")
    mine.write("own_nets.py", "raise SystemExit('the stored code is what counts')")
    mine("resume", paused.id)
    assert paused.digest == unbroken.digest
    loss = trialrun.load(paused.path).evaluate()["loss"]
    assert loss == pytest.approx(paused.result["metrics"]["test/loss"])
    assert len(tensors_at(paused.path / "model.keras")) >= 5
    refused = mine("export", paused.id, "--format", "keras", code=2)
    assert "get_config" in refused.err
    assert not (mine.path / "custom.keras").exists()


@pytest.mark.slow
def test_a_softmax_at_the_end_trains_as_logits_do(mine):
    mine.write("conf/model/soft.yaml", "_target_: own_nets.plain\nending: softmax")
    logits = mine.train(*CUSTOM, "model._target_=own_nets.plain").result["metrics"]
    run = mine.train("model=soft", "train.steps=20")
    for name in ("train/loss", "test/loss"):
        assert run.result["metrics"][name] == pytest.approx(logits[name], rel=1e-5)
    images = np.random.default_rng(0).random((3, 8, 8, 1), np.float32)
    plain = keras.models.load_model(run.path / "model.keras")(images)
    assert np.allclose(trialrun.load(run.path).predict(images).iloc[:, 1:], plain, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("Subclassed model.widht=8", "takes no model.widht. Did you mean model.width?"),
        ("Subclassed model.width=wide", "model.width=wide"),
        ("plain model.units=3", "gives (3,), but the data needs (10,)"),
        ("plain model.ending=sofmax", "own_nets.py, line"),
        ("absent", "cannot be imported"),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_training(mine, words, message):
    target, *more = words.split()
    done = mine(
        *CUSTOM, "tracking.mode=offline", f"model._target_=own_nets.{target}", *more, code=2
    )
    assert message in " ".join(done.err.split())
    assert not list(mine.home.glob("*/*/config.yaml"))


def test_a_source_a_task_an_optimizer_and_a_schedule_enter_the_same_way(project):
    project.write(
        "parts.py",
        """
        import keras
        import numpy as np
        import tensorflow as tf

        def line(slope: float):
            x = np.linspace(-1, 1, 200, dtype="float32")[:, None]
            return tf.data.Dataset.from_tensor_slices((x, slope * x)).shuffle(50).batch(32)

        class Worst:
            terms, metrics = ["square"], ["worst"]

            def __init__(self, spec):
                self.output_shape = (spec.outputs,)

            def losses(self, batch, outputs):
                return {"square": tf.reduce_sum((outputs - batch["targets"]) ** 2, -1)}

            def score(self, predictions):
                errors = (each.outputs - each.batch["targets"] for each in predictions)
                return {"worst": float(max(np.abs(each).max() for each in errors))}

        def descent(lr, momentum):
            return keras.optimizers.SGD(lr, momentum)

        def halved(total_steps):
            return lambda step: 1 if step < total_steps / 2 else 0.5
        """,
    )
    run = project.train(
        *("data=custom", "data._target_=parts.line", "data.slope=3", "model.widths=[]"),
        *(
            "task=custom",
            "task._target_=parts.Worst",
            "decay=custom",
            "decay._target_=parts.halved",
        ),
        *("optimizer=custom", "optimizer._target_=parts.descent", "optimizer.momentum=0.5"),
        *("optimizer.lr=0.2", "train.steps=60", "train.log_every=20", "train.eval_every=30"),
    )
    assert [rate for _, rate in run.curve("train/lr")][::2] == pytest.approx([0.2, 0.1])
    assert run.result["metrics"]["test/worst"] < 0.01
    model = trialrun.load(run.path)
    assert model.predict(np.array([[2.0]])).iloc[0, 0] == pytest.approx(6, abs=0.02)
    assert model.evaluate()["worst"] == pytest.approx(run.result["metrics"]["test/worst"], abs=1e-6)


def test_the_users_yaml_comes_first_and_is_read_however_it_was_saved(project):
    project.write("conf/model/mlp.yaml", "_target_: own_nets.plain")
    preset = project.write("conf/experiment/mine.yml", "")
    preset.write_bytes(codecs.BOM_UTF8 + b"# @package _global_\r\ntrain:\r\n  batch_size: 48\r\n")
    shown = project("experiment=mine", "--cfg", "job").out
    assert "_target_: own_nets.plain" in shown
    assert "\n  batch_size: 48" in shown
    preset.write_text("train:\n\tbatch_size: 48\n")
    said = " ".join(project("experiment=mine", code=2).err.split())
    assert "mine.yml, line 2: YAML does not allow a tab" in said


@pytest.mark.slow
def test_a_keras_application_takes_its_weights_with_their_preprocessing(tmp_path):
    options = {"alpha": 0.25}
    stock = keras.applications.MobileNet((32, 32, 3), include_top=False, weights=None, **options)
    stock.save_weights(file := tmp_path / "stock.weights.h5")
    spec = trialrun.Spec(input_shape=(8, 8, 1), outputs=5)
    settings = {"preprocess": None, "size": None, "dropout": 0.0, "options": options}
    model = keras_application(spec, name="MobileNet", weights=str(file), **settings)
    assert model.output_shape == (None, 5)
    assert np.array_equal(model.weights[0], stock.weights[0])
    base = model.layers[-3]
    given = keras.Model(model.input, base._inbound_nodes[-1].input_tensors[0])
    white_and_black = np.float32([1, 0]).reshape(2, 1, 1, 1) * np.ones((8, 8, 1), np.float32)
    assert list(np.mean(given(white_and_black), (1, 2, 3))) == pytest.approx([1, -1])
    with pytest.raises(trialrun.ConfigError, match="Did you mean MobileNetV2"):
        keras_application(spec, name="mobilenetV2", weights=None, **settings)
