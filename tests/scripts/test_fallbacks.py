"""Which calls of `fit` are left to Keras."""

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
