"""Importing the libraries that are slow to import, or that may not be installed."""

import gc
import importlib
import sys
from types import ModuleType

from runner.errors import ConfigError


def import_tensorflow() -> None:
    if "tensorflow" in sys.modules:
        return
    was_collecting = gc.isenabled()
    gc.disable()  # Collecting during this import takes a fifth of its time, and frees nothing.
    try:
        importlib.import_module("tensorflow")
        importlib.import_module("keras")
    finally:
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
