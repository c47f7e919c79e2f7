"""The choices about hardware that change a run's bits. Each is pinned, and made the same again."""

from dataclasses import dataclass
from typing import Any, Self

import keras

from runner.backends import xla
from runner.backends.backend import Backend
from runner.backends.threads import lanes_pay_off, use_lanes, use_threads
from runner.config.settings import Settings
from runner.config.targets import instantiate
from runner.errors import ConfigError
from runner.learners.learner import Learner
from runner.run.kernels import use_determinism
from runner.store.provenance import processor, versions
from runner.utils.environment import available_cores
from runner.utils.user_code import is_stock

_DECIDE_THE_BITS = ("tensorflow", "keras", "numpy")
_ARITHMETIC = "trialrun's step 2"  # Raise it with any change to how a step rounds.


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
