"""Libraries that only some workloads need."""

import importlib
from types import ModuleType

from runner.errors import ConfigError


def optional(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{error.name} is not installed. Install it with trialrun's extra: pip install "
            f"'.[{extra}]'"
        ) from error
