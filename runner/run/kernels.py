"""Settings that narrow TensorFlow's choice of kernels, and what to say when an op has none left."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism

from runner.config.settings import Switch
from runner.errors import ConfigError

_NOT_IN_XLA = re.compile(r"No registered '(\w+)' OpKernel for XLA_")
_NOT_DETERMINISTIC = re.compile(r"(?=.*determinis)(?=.*implementation).*", re.IGNORECASE)


def use_determinism(asked: Switch, device_kind: str) -> bool:
    """Say whether it was turned on. It holds for the whole process, so `false` has to undo it."""
    if is_on := device_kind == "CPU" if asked == "auto" else asked:
        tf.config.experimental.enable_op_determinism()
    elif asked is False:
        disable_op_determinism()
    return is_on


@contextmanager
def naming_missing_kernels() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if lacking := _NOT_IN_XLA.search(error.message):
            raise ConfigError(
                f"XLA cannot compile the op {lacking[1]}. Do without that op, or without XLA "
                "(backend.xla=false)."
            ) from error
        said = _NOT_DETERMINISTIC.search(error.message)
        if said and isinstance(error, tf.errors.UnimplementedError):
            or_without_xla = ", or backend.xla=false" * ("XLA" in said[0])
            raise ConfigError(
                f'An op has no deterministic kernel. TensorFlow says: "{said[0].strip()}" '
                f"Set backend.deterministic=false{or_without_xla}."
            ) from error
        raise
