"""How large a model is, in the ways that a learner can make it smaller."""

import io

import keras
import numpy as np

from runner.artifacts.saving import write_keras
from runner.config.objective import MODEL_SIZES
from runner.core.spec import Spec
from runner.nn.flops import flops


def measures(model: keras.Model, spec: Spec, file_size: int | None = None) -> dict[str, float]:
    """Without a `file_size`, it is that of the model packed as a learner's is."""
    if file_size is None:
        write_keras(model, file := io.BytesIO(), tightly=True)
        file_size = len(file.getvalue())
    nonzero = sum(np.count_nonzero(each) for each in model.get_weights())
    values = model.count_params(), nonzero, flops(model, spec), file_size
    return dict(zip(MODEL_SIZES, map(float, values), strict=True))
