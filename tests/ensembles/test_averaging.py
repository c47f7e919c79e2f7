from dataclasses import replace

import keras
import numpy as np
import pytest

from runner.artifacts.averaging import Part, build_average, joint_signature, require_averageable
from runner.artifacts.networks import load_keras
from runner.artifacts.saving import write_signed_keras
from runner.errors import ConfigError
from runner.serving.outputs import probabilities, values
from runner.serving.signature import Signature

X = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
LOGITS, PROBS = {"from_logits": True}, {"from_logits": False}
PLAIN = {"kind": "value", "mean": [50.0, 1.0], "scale": [4.0, 3.0]}
LOGGED = {"kind": "value", "mean": [4.0, 2.0], "scale": [0.5, 0.2], "log_shift": [0.0, 1.0]}
# The units, the activation and the decoding of each of two models.
PAIRS = {
    "classes": [(3, None, {"kind": "class"} | LOGITS), (3, "softmax", {"kind": "class"} | PROBS)],
    "one unit": [(1, "sigmoid", {"kind": "class"} | PROBS), (2, None, {"kind": "class"} | LOGITS)],
    "labels": [(2, None, {"kind": "labels"} | LOGITS), (2, "sigmoid", {"kind": "labels"} | PROBS)],
    "values": [(2, None, LOGGED), (2, None, PLAIN | {"non_negative": [False, True]})],
}


def part(number, weight, units, activation, decoding):
    keras.utils.set_random_seed(number)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(units, activation)])
    sides = {
        "inputs": {"dtype": "float32", "shape": [3]},
        "outputs": {"dtype": "float32", "shape": [units]},
    }
    return Part(f"trial_{number}", model, Signature(**sides, classes=[], decoding=decoding), weight)


def meant(model, signature):
    decode = values if signature.decoding["kind"] == "value" else probabilities
    return decode(model(X).numpy(), signature.decoding)


@pytest.mark.parametrize("pair", PAIRS)
def test_the_stored_average_predicts_the_weighted_mean(pair, tmp_path):
    parts = [part(0, 0.75, *PAIRS[pair][0]), part(1, 0.25, *PAIRS[pair][1])]
    wanted = sum(one.weight * meant(one.model, one.signature) for one in parts)
    signature = joint_signature([one.signature for one in parts])
    write_signed_keras(build_average(parts, signature), signature, tmp_path / "model.keras")
    assert np.allclose(meant(load_keras(tmp_path / "model.keras"), signature), wanted, rtol=1e-4)


def test_models_whose_outputs_have_no_mean_are_refused():
    signature = part(0, 1, 2, None, {"kind": "actions"}).signature
    with pytest.raises(ConfigError, match="actions cannot be averaged"):
        require_averageable(signature)
    with pytest.raises(ConfigError, match="own train_step"):
        require_averageable(replace(signature, settings={"own_step": True}))
