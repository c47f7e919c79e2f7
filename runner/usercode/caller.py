"""Working inside a script's or a notebook's process, and leaving it as it was found."""

import logging
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import numpy as np

from runner.usercode.framework_internals import keeping_keras_state, keeping_tensorflow_state
from runner.utils.environment import prepare_environment

is_in_a_caller = ContextVar("is_in_a_caller", default=False)
"""Whether this is a script's or a notebook's process, and not our own command's."""


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Prepare the environment. Afterwards, undo that and every seed and global setting."""
    with ExitStack() as stack:
        stack.callback(is_in_a_caller.reset, is_in_a_caller.set(True))
        stack.callback(_set_environment, dict(os.environ))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.enter_context(keeping_keras_state())
        stack.enter_context(keeping_tensorflow_state())
        for logger in map(logging.getLogger, ("mlflow", "alembic", "optuna")):
            if logger.level:
                stack.callback(logger.setLevel, logger.level)
        prepare_environment()
        yield


def _set_environment(wanted: dict[str, str]) -> None:
    present = dict(os.environ)
    for name in present.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - present.items())
