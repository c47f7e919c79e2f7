"""Telling the loss of a worker from other failures."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from runner.config.config import Config
from runner.errors import TrialrunError
from runner.run.crew import is_multi_worker
from runner.terminal import log

_LOST_CONTACT = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.InternalError,
    tf.errors.FailedPreconditionError,
)


@contextmanager
def naming_lost_workers(config: Config) -> Iterator[None]:
    try:
        yield
    except _LOST_CONTACT as error:
        if not is_multi_worker(config):
            raise
        log(error.message)
        raise TrialrunError(
            "Another worker has died or cannot be reached. The checkpoints are whole: start all "
            "the workers again with the same id, and the run continues."
        ) from error
