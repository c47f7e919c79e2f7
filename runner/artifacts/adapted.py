"""What `adapt` leaves in a model besides weights: vocabularies, and a normalization's constants.

A checkpoint holds neither, and a model's function may not make the same ones twice. So a run
stores those that it began with.
"""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from runner.artifacts import networks, packages
from runner.artifacts.references import InRun, Location
from runner.errors import WeightsError
from runner.nn.keras_internals import all_layers
from runner.store.folder import MODEL

NAME = "adapted.json"

Adapted = list[dict[str, Any]]
"""For each such layer its `name`, and a `vocabulary` with any `idf_weights`, or `statistics`."""

_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)


def layers_of(model: keras.Model) -> Iterator[tuple[str, keras.Layer]]:
    """The layers that adapt. The lookup inside a `TextVectorization` goes by that layer's name."""
    layers = list(all_layers(model))
    texts = (layer for layer in layers if isinstance(layer, keras.layers.TextVectorization))
    owners = {id(inner): text.name for text in texts for inner in all_layers(text)}
    for layer in layers:
        is_normalization = isinstance(layer, keras.layers.Normalization) and layer.weights
        if is_normalization or isinstance(layer, _LOOKUPS):
            yield owners.get(id(layer), layer.name), layer


def state_of(model: keras.Model) -> Adapted:
    return [{"name": name} | _state(layer) for name, layer in layers_of(model)]


def _state(layer: keras.Layer) -> dict[str, Any]:
    if not isinstance(layer, _LOOKUPS):
        return {"statistics": [values.tolist() for values in layer.get_weights()]}
    try:
        tokens = layer.get_vocabulary()
    except UnicodeError:  # Bytes that are not text, which only a SavedModel can hold.
        return {}
    state = {"vocabulary": [t.item() if isinstance(t, np.generic) else t for t in tokens]}
    if layer.output_mode == "tf_idf":
        state["idf_weights"] = np.asarray(layer.idf_weights_const)[: len(tokens)].tolist()
    return state


def restore(model: keras.Model, stored: Adapted) -> None:
    """Give a model that was built again what its first build had. Call it before any trace."""
    if not stored:
        return
    layers = [layer for _, layer in layers_of(model)]
    try:
        for layer, state in zip(layers, stored, strict=True):
            _set_state(layer, state)
    except (ValueError, RuntimeError) as error:
        raise WeightsError(
            "The vocabularies and statistics that the run began with do not fit the model that "
            f"its function makes now: {networks.in_one_line(error)}. Restore what it reads."
        ) from error


def _set_state(layer: keras.Layer, state: dict[str, Any]) -> None:
    if "statistics" in state:
        layer.set_weights(list(map(np.asarray, state["statistics"])))
        layer.finalize_state()
    elif "vocabulary" in state and not _state(layer).items() <= state.items():
        _set_vocabulary(layer, state)


def _set_vocabulary(layer: keras.Layer, state: dict[str, Any]) -> None:
    if not isinstance(state["vocabulary"], list):  # Keras would read the file that a text names.
        raise ValueError("a stored vocabulary is not a list")
    layer.set_vocabulary(state["vocabulary"], idf_weights=state.get("idf_weights"))
    if layer.input_vocabulary is not None:
        _put_in_config(layer, state)


def _put_in_config(layer: keras.Layer, state: dict[str, Any]) -> None:
    layer.input_vocabulary, layer.input_idf_weights = state["vocabulary"], state.get("idf_weights")


def make_portable(model: keras.Model) -> None:
    """Have Keras save each vocabulary whole.

    Of one that came from a file it would save only the path. One that was adapted it would save as
    lines in the locale's encoding, which is safe only for printable ASCII.
    """
    for _, layer in layers_of(model):
        if not (state := _state(layer)).get("vocabulary"):
            continue
        text = "".join(map(str, state["vocabulary"]))
        is_plain = text.isascii() and text.isprintable() and state["vocabulary"][-1] != ""
        if isinstance(layer.input_vocabulary, str | Path):
            _set_vocabulary(layer, state)
        elif layer.input_vocabulary is None and not is_plain:
            _put_in_config(layer, state)


def at_start_of(run: Path) -> Adapted:
    """What a resume needs. It must not depend on the saved model, which it may have to replace."""
    if not (run / NAME).is_file():
        return []
    with packages.reading(run / NAME):
        return list(json.loads((run / NAME).read_bytes()))


def in_folder(folder: Path) -> Adapted:
    if (folder / NAME).is_file() or not (folder / MODEL).is_file():
        return at_start_of(folder)
    return in_keras_file(folder / MODEL)


def in_keras_file(file: Path) -> Adapted:
    with packages.reading(file), zipfile.ZipFile(file) as archive:
        return json.loads(archive.read(NAME)) if NAME in archive.namelist() else []


def _stored_at(location: Location) -> Adapted:
    if isinstance(location, InRun):
        return in_folder(location.folder.path)
    if (kind := packages.kind_of(location)) == "archive":
        return in_folder(packages.unpack_to_cache(location))
    if kind != "keras":
        return []
    if (stored := in_keras_file(location)) or networks.needs_code(location):
        return stored
    return state_of(networks.load_keras(location))


def take_over(
    model: keras.Model, location: Location, *, may_resize: bool
) -> tuple[list[str], list[str]]:
    """After a warm start, make the model read its inputs as the loaded weights expect.

    `may_resize` says that every embedding was loaded, so that a vocabulary of another size fits.
    Returns the names of the vocabularies that were replaced, and of those that could not be.
    """
    lookups, taken, kept = [], [], []
    for name, layer in layers_of(model):
        if isinstance(layer, _LOOKUPS):
            lookups.append((name, layer))
        else:
            layer.finalize_state()
    stored = {state["name"]: state for state in _stored_at(location)} if lookups else {}
    has_embedding = any(isinstance(layer, keras.layers.Embedding) for layer in all_layers(model))
    for name, layer in lookups:
        own, state = _state(layer), stored.get(name, {})
        if own.items() <= state.items():
            continue
        size = len(state.get("vocabulary", ()))
        is_free = layer.pad_to_max_tokens or (
            layer.output_mode == "int" and has_embedding and may_resize
        )
        fits = size == len(own["vocabulary"]) or (is_free and 0 < size <= (layer.max_tokens or 0))
        if fits and ("idf_weights" in own) == ("idf_weights" in state):
            _set_vocabulary(layer, state)
            taken.append(name)
        else:
            kept.append(name)
    make_portable(model)
    return taken, kept
