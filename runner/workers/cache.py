"""What a sweep's worker keeps between its jobs, and whether it is fit for the next one."""

import gc
import random
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.config.config import Config
from runner.config.marks import Mark
from runner.config.settings import Settings, keys_with
from runner.config.tree import flatten, is_under
from runner.core.source import Array, Source, source_extras
from runner.factory.network import make_model_and_source
from runner.nn.tensorflow_internals import RandomOps
from runner.nn.variables import count_weights
from runner.run.cache import BuildCache
from runner.run.hardware import Hardware
from runner.usercode import from_python
from runner.usercode.user_code import is_named_in, is_stock, targets_in
from runner.usercode.user_state import UserState
from runner.workers.data_reuse import KeptData, OpenedData

_MOST_MODELS_IN_A_PROCESS = 200  # TensorFlow never gives back all the memory of a graph.
_MOST_UNCOLLECTED_PARAMETERS = 5_000_000


class WorkerCache(BuildCache):
    """A worker's hardware, data and kernels, which it keeps from one trial to the next."""

    _latest_data: OpenedData

    def __init__(
        self,
        while_opening: Callable[[], AbstractContextManager[None]] = nullcontext,
        random_ops: RandomOps | None = None,
        on_claim: Callable[[], None] = lambda: None,
    ) -> None:
        self.hardware: Hardware | None = None
        self.data = KeptData(while_opening)
        self.models_made = self._uncollected_parameters = 0
        self._random_ops, self._on_claim = random_ops, on_claim

    def claim_hardware(self, settings: Settings) -> Hardware:
        self.hardware = self.hardware or Hardware.claim(settings)
        self._on_claim()
        return self.hardware

    def open_data(
        self, settings: Settings, pins: dict[str, Any] | None, split_codes: Array | None
    ) -> Source:
        self._latest_data = self.data.open(settings, pins, split_codes)
        return self._latest_data.source

    def make_model(
        self, settings: Settings, backend: Backend, source: Source
    ) -> tuple[keras.Model, Source]:
        if self._uncollected_parameters > _MOST_UNCOLLECTED_PARAMETERS:
            gc.collect()  # A model is full of cycles, so nothing else frees its variables in time.
            self._uncollected_parameters = 0
        with self.keeping_kernels(settings):
            made = make_model_and_source(settings, backend, source, self._latest_data.for_model)
        self.models_made += 1
        self._uncollected_parameters += count_weights(made[0])
        return made

    def stock_key(self, config: Config) -> str | None:
        tree, data = config.tree, self._latest_data
        has_own_augment = data.may_have_state and source_extras(data.in_use).augment
        if has_own_augment or is_named_in(tree | {"data": None}):
            return None
        outside = keys_with(Mark.OUTSIDE_GRAPH, Mark.GRAPH_INPUT, Mark.OPTIONAL_GRAPH_INPUT)
        shaping = {
            key: value for key, value in flatten(tree).items() if not is_under(key, *outside)
        }
        return repr((shaping, config.settings.pinned.given, data.token))

    def keeping_kernels(self, settings: Settings) -> AbstractContextManager[None]:
        if settings.backend.fast_paths and self._random_ops:
            return self._random_ops.keeping_kernels()
        return nullcontext()


class WorkerProcess:
    """Holds the cache, and watches for anything that one job would leave for the next."""

    def __init__(self) -> None:
        self._random_ops = RandomOps.watch()
        self._user_state = UserState(_library_settings, self._seeded_state)
        self._user_state.install()
        self.is_used = False
        self._cache = WorkerCache(
            self._user_state.reading_data, self._random_ops, self._watch_passed
        )

    def start_job(self, config: Config) -> WorkerCache:
        """Call once the job's code can be imported, and before it is."""
        self.is_used = True
        own = (target for target in targets_in(config.tree) if not is_stock(target))
        self._user_state.installed |= {target.rpartition(".")[0] for target in own}
        return self._cache

    def _watch_passed(self) -> None:
        if from_python.is_live():
            self._user_state.watch(sys.modules[from_python.MODULE])

    def suits(self, config: Config) -> bool:
        """TensorFlow fixes its devices and threads at a process's first op."""
        with self._cache.keeping_kernels(config.settings):
            return not self._cache.hardware or self._cache.hardware.suits(config.settings)

    def is_as_new_for(self, config: Config) -> bool:
        """Whether a trial would find the user's modules as they would be in a new process."""
        data, settings = self._cache.data, config.settings
        if self._user_state.holds_data and not (
            data.times_opened == 1 and data.find(settings, settings.pinned.data)
        ):
            return False
        return not (is_named_in(config.tree) and self._user_state.has_changed())

    @property
    def should_restart(self) -> bool:
        return self._cache.models_made >= _MOST_MODELS_IN_A_PROCESS

    def _seeded_state(self) -> object:
        numpy = np.random.get_state(legacy=False)["state"]
        draws = self._random_ops and (self._random_ops.made, self._random_ops.seedings)
        policy = keras.config.dtype_policy().name
        return random.getstate(), numpy["key"].tobytes(), numpy["pos"], draws, policy


def _library_settings() -> object:
    return (
        *(keras.config.floatx(), keras.config.epsilon(), keras.config.image_data_format()),
        *(tf.config.optimizer.get_jit(), tf.config.optimizer.get_experimental_options()),
        tf.config.functions_run_eagerly(),
        tf.config.experimental.tensor_float_32_execution_enabled(),
    )
