"""Stored weights as arrays with names. No model is built for this, so no code is run."""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import h5py
import numpy as np

from runner.artifacts import packages
from runner.artifacts.references import InRun, Location
from runner.core.source import Array
from runner.core.state import State
from runner.errors import ConfigError, DataError, WeightsError
from runner.store.archive import DamagedError, read_state
from runner.store.checkpoints import eval_weights
from runner.store.folder import MODEL


class Tensor(NamedTuple):
    layers: tuple[str, ...]
    """The names of its layer and of those around that, the outermost first."""
    slot: str | int
    """Its name in that layer, or its index, since Keras's files store no names."""
    value: Array

    def __str__(self) -> str:
        return f"{self.layers[-1] if self.layers else ''}/{self.slot}"


def tensors_at(location: Location) -> list[Tensor]:
    if isinstance(location, InRun):
        if location.is_stored:
            return tensors_at(location.folder.path / MODEL)
        return _name_tensors(*read_checkpoint_weights(location))
    with packages.reading(location):
        match packages.kind_of(location):
            case "archive":
                return tensors_at(packages.unpack_to_cache(location) / MODEL)
            case "keras":
                with zipfile.ZipFile(location) as archive:
                    return _from_hdf5(io.BytesIO(archive.read("model.weights.h5")))
            case "weights":
                return _from_hdf5(location)
            case "checkpoint":
                engine = _state(location)["trainer"]["engine"]
                return _name_tensors(engine["names"], eval_weights(engine))
    raise WeightsError(f"{location} has no weights by name. Export it as keras or as an archive.")


def read_checkpoint_weights(run: InRun) -> tuple[list[str], list[Array]]:
    """The names and values of the weights that a run would be scored with at a moment."""
    checkpoints = run.folder.checkpoints
    if not (steps := checkpoints.steps()):
        raise ConfigError(f"{run.folder.ref} has no checkpoint. Resume it until it has one.")
    step = int(run.moment) if run.moment.isdigit() else steps[-1]
    state = _state(checkpoints.file("step", step if step in steps else steps[-1]))
    engine, best = state["trainer"]["engine"], state["selection"]["step"]
    if best is not None and (run.moment == "best" or (step == best and step not in steps)):
        return engine["names"], _state(checkpoints.file("best", best))["weights"]
    if step not in steps:
        kept = ", ".join(map(str, sorted({*steps, best or steps[-1]})))
        raise ConfigError(f"{run.folder.ref} has no weights of step {step}. It has: {kept}.")
    return engine["names"], eval_weights(engine)


def _state(file: Path) -> State:
    try:
        return read_state(file)
    except DamagedError as error:
        raise DataError(f"In {file.parent}, {error}. Name another step with REF@STEP.") from error


def _name_tensors(names: list[str], values: list[Array]) -> list[Tensor]:
    paths = [name.split("/") for name in names]
    return [
        Tensor(tuple(path[:-1]), path[-1], value) for path, value in zip(paths, values, strict=True)
    ]


def _from_hdf5(file: Path | io.BytesIO) -> list[Tensor]:
    with h5py.File(file) as root:
        if "layer_names" in root.get("model_weights", root).attrs:
            return list(_from_legacy(root.get("model_weights", root)))
        return list(_from_group(root, ()))


def _from_group(group: Any, layers: tuple[str, ...]) -> Iterator[Tensor]:
    children = dict(_children(group))
    if (own := children.pop("vars", None)) is not None:
        layers = (*layers, own.attrs.get("name", group.name.rpartition("/")[2]))
        for key, dataset in _children(own):
            yield Tensor(layers, int(key) if key.isdigit() else key, _value(dataset))
    for key, child in children.items():
        if key != "optimizer" and isinstance(child, h5py.Group):
            yield from _from_group(child, layers)


def _from_legacy(root: Any) -> Iterator[Tensor]:
    """The tensors in a Keras 2 file, the format that `keras.applications` uses."""
    for layer, group in _children(root):
        counts: Counter[tuple[str, ...]] = Counter()
        for name in group.attrs.get("weight_names", ()):
            # Only a weight's name tells of a layer inside this one. Keras 2 may have numbered it.
            owner = PurePosixPath(name.decode() if isinstance(name, bytes) else name).parent.name
            is_own = re.fullmatch(rf"({re.escape(layer)}(_\d+)?)?", owner)
            layers = (layer,) if is_own else (layer, owner)
            yield Tensor(layers, counts[layers], _value(group[name]))
            counts[layers] += 1


def _children(group: Any) -> Iterator[tuple[str, Any]]:
    """A group's members, without links, which can lead into other files."""
    links = ((key, group.get(key, getlink=True)) for key in group)
    return ((key, group[key]) for key, link in links if isinstance(link, h5py.HardLink))


def _value(dataset: Any) -> Array:
    if dataset.external or dataset.is_virtual or dataset.nbytes > packages.LARGEST_UNPACKED:
        raise ValueError(f"{dataset.name} is not stored in it")
    return np.asarray(dataset)
