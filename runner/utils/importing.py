"""Importing the libraries that are slow to import, or that may not be installed."""

import gc
import importlib
import sys
from types import ModuleType
from typing import Any

from runner.errors import ConfigError


class _OnFirstUse:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


def import_tensorflow() -> None:
    if "tensorflow" in sys.modules:
        return
    was_collecting = gc.isenabled()
    gc.disable()  # Collecting during this import takes a fifth of its time, and frees nothing.
    # Another sixth goes on a part of SciPy that Keras wants only for audio files.
    scipy, stand_in = vars(importlib.import_module("scipy")), _OnFirstUse("scipy.signal")
    scipy.setdefault("signal", stand_in)
    try:
        importlib.import_module("tensorflow")
        importlib.import_module("keras")
    finally:
        if scipy["signal"] is stand_in:
            del scipy["signal"]
        if was_collecting:
            gc.enable()


def optional(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{error.name} is not installed. Install it with trialrun's extra: pip install "
            f"'.[{extra}]'"
        ) from error
