"""What can go wrong between the workers of one run."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from runner.backends.collective import Collective
from runner.config.config import Config
from runner.config.resuming import FREE, LENGTHS
from runner.config.tree import flatten, is_under
from runner.errors import ConfigError, TrialrunError
from runner.run.cluster import is_multi_worker
from runner.utils.terminal import log

_LOST_CONTACT = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.InternalError,
    tf.errors.FailedPreconditionError,
)


@contextmanager
def translate_worker_errors(config: Config) -> Iterator[None]:
    try:
        yield
    except _LOST_CONTACT as error:
        if not is_multi_worker(config):
            raise
        log(error.message)
        cause = error.message.strip().splitlines()[-1][:200]
        raise TrialrunError(
            "Another worker has died or cannot be reached. The checkpoints are intact: start all "
            "the workers again with the same id, and the run continues. "
            f"TensorFlow said: {cause}"
        ) from error


def require_same_run(config: Config, data_digest: str, collective: Collective) -> None:
    """Workers that differ would train on in silence, each with weights of its own."""
    if collective.size == 1:
        return
    settings = {
        key: value
        for key, value in flatten(config.tree).items()
        if is_under(key, *LENGTHS) or not is_under(key, "id", "name", *FREE)
    }
    ours = hashlib.sha256(json.dumps([settings, data_digest], sort_keys=True).encode()).digest()
    differs = collective.gather(collective.broadcast(ours) != ours)
    if any(differs):
        raise ConfigError(
            f"Worker {differs.index(1)} has other settings or other data than the chief. Give "
            "every worker the same command and files."
        )
