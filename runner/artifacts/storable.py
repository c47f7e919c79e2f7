"""Finding out before training how a model can be stored."""

import random
import tempfile
from pathlib import Path

import keras

from runner.artifacts import adapted, networks
from runner.artifacts.keras_files import write_keras
from runner.artifacts.signature import can_be_called
from runner.config.settings import Settings
from runner.core.spec import Spec
from runner.nn.keras_internals import all_layers
from runner.store.folder import MODEL
from runner.usercode.user_code import is_ours

_problems: dict[tuple[object, ...], str | None] = {}
"""By what a model is made of, so that a sweep's worker tries each kind of model once."""


def prepare(model: keras.Model, settings: Settings, spec: Spec, resumed: Path | None) -> list[str]:
    """Call before the model is traced. `resumed` is the folder of a run that has a checkpoint.

    Returns lines for the header, if the model will not be stored as a plain `.keras` file.
    """
    if resumed:
        adapted.restore(model, adapted.at_start_of(resumed))
    adapted.make_portable(model)
    if is_ours(settings.model.target):
        return []
    if not can_be_called(model):
        return ["weights only, since it has no call; trialrun.load(...).network is the model"]
    if problem := keras_problem(model):
        return [f"weights and a SavedModel, since Keras cannot load it again ({problem})"]
    if _has_own_code(model):
        return ["model.keras, and a SavedModel that predicts without your code"]
    return []


def keras_problem(model: keras.Model) -> str | None:
    """Why a `.keras` file cannot hold the model. It is tried only where there is a doubt."""
    layers = [model, *all_layers(model)]
    members = [id(inner) for layer in layers for inner in getattr(layer, "layers", ())]
    operations = [type(step) for layer in layers for step in getattr(layer, "operations", ())]
    shared = len(members) - len(set(members))
    has_only_layers = all(issubclass(kind, keras.Layer) for kind in operations)
    has_vocabulary = any(hasattr(layer, "get_vocabulary") for layer in layers)
    if has_only_layers and not (shared or has_vocabulary or _has_own_code(model)):
        return None
    kinds = frozenset(kind.__qualname__ for kind in (*map(type, layers), *operations))
    if (key := (kinds, shared)) not in _problems:
        _problems[key] = _try_round_trip(model)
    return _problems[key]


def _has_own_code(model: keras.Model) -> bool:
    return any(
        isinstance(layer, keras.layers.Lambda) or not type(layer).__module__.startswith("keras.")
        for layer in (model, *all_layers(model))
    )


def _try_round_trip(model: keras.Model) -> str | None:
    # Loading makes layers, which draw seeds. The run must not depend on whether this was tried.
    seeds = random.getstate()
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, MODEL)
        try:
            write_keras(model, file, tightly=False)
            if networks.needs_code(file):
                return None  # Such a file is read only for its weights.
            again = networks.load_keras(file)
        except Exception as error:
            return networks.in_one_line(error.__cause__ or error)
        finally:
            random.setstate(seeds)
    if len(again.weights) != len(model.weights):
        return "it would lose the sharing of weights"
    return None if _tokens(again) == _tokens(model) else "it would lose a vocabulary"


def _tokens(model: keras.Model) -> list[str]:
    return sorted(repr(state.get("vocabulary")) for state in adapted.state_of(model))
