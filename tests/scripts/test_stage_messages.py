"""What a script's run says of its stages."""

import pytest


@pytest.mark.slow
def test_a_callback_for_test_batches_matters_only_with_validation(project):
    script = """
    import keras
    import numpy as np

    class Follower(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            print("batch", batch)

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    for part in (0.0, 0.5):
        x = np.eye(8, 2)
        model.fit(x, x[:, 0], 2, verbose=0, callbacks=[Follower()], validation_split=part)
    """
    project.write("train.py", script)
    done = project("train.py", "id=a", "tracking.mode=offline")
    assert ["Keras's own fit" in stage for stage in done.err.split("Stage ")[1:]] == [False, True]
    assert done.out == "a\nbatch 0\nbatch 1\n"


TWO_CALLS = """
import keras
import numpy as np

class Scoreless(keras.Sequential):
    def train_step(self, data):
        return {"error": super().train_step(data)["loss"]}

UNITS, x = 1, np.eye(8, 2)
for kind in (keras.Sequential, Scoreless):
    model = kind([keras.Input((2,)), keras.layers.Dense(UNITS)])
    model.compile("sgd", "mse")
    model.fit(x, x[:, :1], 2, verbose=2)
"""


@pytest.mark.slow
def test_a_resume_says_where_each_stage_stands(project):
    project.write("train.py", TWO_CALLS)
    project("train.py", "id=a", "train.stop_at=6", "tracking.mode=offline")
    done = project("resume", "a")
    first, second = done.err.split("Stage ")[1:]
    assert "restored" in first
    assert "resuming from step 6" in second
    assert [line.split()[0] for line in done.out.splitlines()] == ["a", "4/4", "4/4"]


@pytest.mark.slow
def test_a_sweep_says_that_the_last_model_has_no_score(project):
    project.write("train.py", TWO_CALLS)
    done = project("-m", "train.py", "script.UNITS=2", "tracking.mode=offline")
    assert "no train/loss to rank by" in done.err
