"""The diagnostics, on named inputs that hold text and sequences whose length varies."""

import pytest

pytestmark = pytest.mark.slow

WORDS = (
    *("model=custom", "model._target_=named.model", "data=custom", "data._target_=named.data"),
    *("data.live=true", "train.epochs=2"),
)


@pytest.fixture(autouse=True)
def _users_code(project):
    project.write(
        "named.py",
        """
        import keras
        import numpy as np
        import tensorflow as tf
        from keras import layers

        def data(spoilt=False):
            def batches():
                for length in (2, 5, 3):
                    inputs = {
                        "tokens": np.ones((4, length), np.int32),
                        "colour": np.array(["red", "blue"] * 2),
                        "size": np.float32([1, np.nan if spoilt and length == 3 else 2, 3, 4]),
                    }
                    yield inputs, np.int32([0, 1, 0, 1])

            kinds = {
                "tokens": tf.TensorSpec([None, None], tf.int32),
                "colour": tf.TensorSpec([None], tf.string),
                "size": tf.TensorSpec([None]),
            }
            signature = kinds, tf.TensorSpec([None], tf.int32)
            dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
            return {"train": dataset, "val": dataset.take(1)}

        def model():
            inputs = {
                "tokens": keras.Input((None,), dtype="int32", name="tokens"),
                "colour": keras.Input((), dtype="string", name="colour"),
                "size": keras.Input((), name="size"),
            }
            features = [
                layers.GlobalAveragePooling1D()(layers.Embedding(3, 2)(inputs["tokens"])),
                layers.Embedding(3, 2)(layers.Hashing(3)(inputs["colour"])),
                layers.Reshape((1,))(inputs["size"]),
            ]
            model = keras.Model(inputs, layers.Dense(2, "softmax")(layers.Concatenate()(features)))
            model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
            return model
        """,
    )


def test_tensorboard_and_the_plots_change_no_weight(project):
    shown = project.train(*WORDS, "diagnostics.tensorboard=true", "diagnostics.pictures=true")
    assert shown.digest == project.train(*WORDS, "diagnostics.every=1000").digest
    assert list(shown.path.glob("tensorboard/validation/events.*"))
    assert (shown.path / "pictures/curves.png").is_file()
    assert shown.curve("train/accuracy")


@pytest.mark.parametrize("mode", ["eager", "numerics", "overfit"])
def test_each_debug_mode_trains(project, mode):
    run = project.train(*WORDS, f"debug={mode}", "backend.deterministic=false")
    assert run.result["status"] == "finished"


def test_the_postmortem_names_the_bad_input(project):
    run = project.train(*WORDS, "+data.spoilt=true", code=5)
    findings = project("postmortem", run.id, "--json").json
    assert (findings["step"], findings["cause"]) == (3, "data")
    assert list(findings["bad_examples"]) == ["inputs/size"]
