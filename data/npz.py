import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from runner.config.settings import Switch
from runner.core.constraints import Name, Names, Paths
from runner.core.source import Array, Context
from runner.datasets.arrays import ArraySource
from runner.datasets.forms import arrays_of
from runner.datasets.labelled import Labelled, from_arrays
from runner.datasets.paths import data_files
from runner.datasets.planned import Options
from runner.datasets.splits import Splitting, read_parts
from runner.errors import ConfigError
from runner.serving.examples import read_array


def npz(
    context: Context,
    *,
    path: Paths,
    inputs: Name = "x",
    target: Name = "y",
    weight: Name | None = None,
    group: Name | None = None,
    time: Name | None = None,
    classes: Names | None = None,
    standardize: bool = False,
    scale: Switch = "auto",
    val_path: Paths | None = None,
    test_path: Paths | None = None,
    **splitting: Unpack[Splitting],
) -> ArraySource:
    """Arrays by key, from `.npz` files or from `.npy` files, whose key is their name."""
    keys = {"inputs": inputs, "target": target, "weight": weight, "group": group, "time": time}

    def read(paths: Sequence[Path]) -> Labelled:
        holders = _holders(data_files(paths, (".npz", ".npy")))
        found = {name: _array(holders, name, key) for name, key in keys.items() if key}
        arrays = arrays_of((found["inputs"], found["target"], found.get("weight")))
        return Labelled(arrays, found.get("group"), found.get("time"))

    options = Options(scale, classes or (), standardize, encoding={"key": inputs})
    return from_arrays(read_parts(read, path, val_path, test_path), context, splitting, options)


def _holders(files: Sequence[Path]) -> dict[str, list[Path]]:
    """The files that hold each key."""
    holders: dict[str, list[Path]] = {}
    for file in files:
        keys = [file.stem]
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                keys = [name.removesuffix(".npy") for name in archive.namelist()]
        elif file.suffix.lower() != ".npy":
            read_array(file, None)  # It says what is wrong with the file.
        for key in keys:
            holders.setdefault(key, []).append(file)
    return holders


def _array(holders: dict[str, list[Path]], setting: str, key: str) -> Array:
    if key not in holders:
        raise ConfigError(
            f"There is no array {key}. Set data.{setting} to one of: {', '.join(holders)}."
        )
    arrays = [read_array(file, key) for file in holders[key]]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
