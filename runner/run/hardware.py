"""The hardware choices that affect a run's results. Each is pinned, and made again on a resume."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import keras
import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism

from runner.backends import xla
from runner.backends.backend import Backend
from runner.backends.threads import lanes_pay_off, use_lanes, use_threads
from runner.config.settings import Settings, Switch
from runner.config.targets import instantiate
from runner.errors import ConfigError
from runner.learners.learner import Learner
from runner.store.provenance import processor, versions
from runner.utils.environment import available_cores
from runner.utils.user_code import is_stock

_NOT_IN_XLA = re.compile(r"No registered '(\w+)' OpKernel for XLA_")
_NOT_DETERMINISTIC = re.compile(r"(?=.*determinis)(?=.*implementation).*", re.IGNORECASE)

_DECIDE_THE_BITS = ("tensorflow", "keras", "numpy")
_ARITHMETIC = "trialrun's step 2"  # Raise it with any change to how a step rounds.


def use_determinism(asked: Switch, device_kind: str) -> bool:
    """Say whether it was turned on. It holds for the whole process, so `false` has to undo it."""
    if is_on := device_kind == "CPU" if asked == "auto" else asked:
        tf.config.experimental.enable_op_determinism()
    elif asked is False:
        disable_op_determinism()
    return is_on


@contextmanager
def translate_kernel_errors() -> Iterator[None]:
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


@dataclass(frozen=True)
class Hardware:
    backend: Backend
    threads: int
    lanes: int
    """The threads compute so many parts of a batch side by side."""
    is_deterministic: bool

    @classmethod
    def claim(cls, settings: Settings) -> Self:
        """Call before TensorFlow's first op."""
        threads = _threads(settings)
        backend: Backend = instantiate("backend", settings.backend)
        lanes = threads if _wants_lanes(settings, backend, threads) and use_lanes() else 1
        is_deterministic = use_determinism(settings.backend.deterministic, backend.device_kind)
        return cls(backend, threads, lanes, is_deterministic)

    def uses_xla(
        self, settings: Settings, model: keras.Model, learner: Learner, steps: int
    ) -> bool:
        """`steps` counts those of every run that will share the compiled step."""
        pinned = settings.pinned
        if settings.debugs("eager", "numerics"):
            return False
        if settings.backend.xla != "auto":
            return settings.backend.xla
        is_same_hardware = (
            pinned.processor == processor() and pinned.devices == self.backend.devices
        )
        if pinned.xla is not None and is_same_hardware:
            return pinned.xla
        # A teacher, a learner or a task of the user's may have ops that XLA lacks or slows down.
        is_plain = learner.is_plain and is_stock(settings.task.target)
        return (
            is_plain and not settings.distill.teacher and xla.pays_off(model, self.backend, steps)
        )

    @property
    def pins(self) -> dict[str, Any]:
        libraries = [f"{name} {versions().get(name)}" for name in _DECIDE_THE_BITS]
        return {
            "processor": processor(),
            "devices": self.backend.devices,
            "replicas": self.backend.replicas,
            "libraries": ", ".join([*libraries, _ARITHMETIC]),
            "threads": self.threads,
            "lanes": self.lanes,
            "deterministic": self.is_deterministic,
        }


def _threads(settings: Settings) -> int:
    asked, pinned = settings.backend.threads, settings.pinned
    earlier = pinned.threads if pinned.processor == processor() else None
    threads = use_threads(asked or earlier or available_cores())
    if asked not in (None, threads):
        raise ConfigError(
            f"backend.threads={asked} cannot be had: TensorFlow already runs with {threads} in "
            "this process. Start a new one, or leave backend.threads out."
        )
    return threads


def _wants_lanes(settings: Settings, backend: Backend, threads: int) -> bool:
    pinned, train = settings.pinned, settings.train
    return (
        not (pinned.lanes == 1 and pinned.processor in (None, processor()))
        and (backend.device_kind, backend.replicas, train.micro_batches) == ("CPU", 1, 1)
        and settings.backend.xla is not True
        and settings.backend.precision == "float32"
        and is_stock(settings.learner.target)
        and is_stock(settings.task.target)  # A loss of the user's may compare a batch's rows.
        and not settings.distill.teacher  # It might be left with a single thread.
        and not settings.model.arguments.get("batch_norm")  # It makes the convnet slower in lanes.
        and lanes_pay_off(settings.model.target, train.batch_size, threads)
    )
