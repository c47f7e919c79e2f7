import pytest

SOURCE = """
    import logging, warnings
    import keras

    class Loud(keras.layers.Layer):
        def call(self, x):
            warnings.warn("said in a layer")
            return x

    def model(spec):
        warnings.warn("said by warnings", stacklevel=2)
        logging.warning("said by %s", "logging")
        logging.getLogger("own").info("only for information")
        dense = keras.layers.Dense(10, input_shape=[64])  # Keras warns of this.
        layers = [keras.layers.Flatten(), Loud(), dense]
        return keras.Sequential([keras.Input(spec.input_shape), *layers])

    def hook():
        return lambda report: logging.getLogger("own").error("said at every step")
    """


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [(), ("-m", "seed=0,1", "sweep.workers=1")])
def test_the_users_own_warnings_are_shown_once_and_keras_s_are_not(project, sweep):
    project.write("own.py", SOURCE)
    own = ("model=custom", "model._target_=own.model", "hooks.loud._target_=own.hook")
    quiet = ("tracking.mode=offline", "diagnostics.pictures=false", "train.steps=4")
    shown = project(*sweep, *own, *quiet, "train.eval_every=1").err
    for place in ("in a layer", "by warnings", "by logging", "at every step"):
        assert shown.count(f"Warning: said {place}") == 1
    assert "input_shape" not in shown
    assert "only for information" not in shown
