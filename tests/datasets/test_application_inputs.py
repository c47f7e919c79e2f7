"""Keras's stock networks see pixels in the range that they were made for."""

import keras
import numpy as np
import pytest

from models.keras_application import keras_application
from runner.core.spec import Spec


@pytest.mark.slow
@pytest.mark.parametrize(("preprocess", "white"), [("auto", 1), (None, 1 / 127.5 - 1)])
def test_a_network_that_scales_by_itself_gets_0_to_255_unless_the_run_is_old(preprocess, white):
    spec = Spec(input_shape=(32, 32, 3), outputs=2)
    settings = {"weights": None, "size": None, "dropout": 0, "options": {}}
    model = keras_application(spec, name="MobileNetV3Small", preprocess=preprocess, **settings)
    *before, base, _, _ = model.layers
    seen = np.ones((1, 32, 32, 3), "float32")
    for layer in [*before[1:], base.layers[1]]:
        seen = layer(seen)
    assert isinstance(base.layers[1], keras.layers.Rescaling)
    assert np.allclose(seen, white)
