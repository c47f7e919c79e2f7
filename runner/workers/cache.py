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
from runner.config.settings import Settings
from runner.core.source import Array, Source
from runner.factory.network import building, make_model_and_source
from runner.nn.tensorflow_internals import RandomOps
from runner.run.cache import BuildCache, CachedEngine
from runner.run.hardware import Hardware
from runner.usercode import from_python
from runner.usercode.user_code import is_marked_reusable, is_ours, is_stock, targets_in
from runner.usercode.user_state import UserState
from runner.workers.data_reuse import KeptData, OpenedData

_MOST_ENGINES, _MOST_PARAMETERS = 16, 10_000_000
# TensorFlow never gives back all the memory of a graph.
_MOST_ENGINES_IN_A_PROCESS = 200
_MOST_SPARE_MODELS, _LARGEST_SPARE_MODEL = 64, 100_000


class WorkerCache(BuildCache):
    """A worker's cache of data, models and compiled steps."""

    _latest_data: OpenedData

    def __init__(
        self,
        while_opening: Callable[[], AbstractContextManager[None]] = nullcontext,
        random_ops: RandomOps | None = None,
        on_claim: Callable[[], None] = lambda: None,
    ) -> None:
        self.hardware: Hardware | None = None
        self.data = KeptData(while_opening)
        self.engines_built = self._parameters_built = 0
        self._random_ops, self._on_claim = random_ops, on_claim
        self._spare_models: dict[str, tuple[keras.Model, Source]] = {}
        self._engines: list[CachedEngine] = []
        """The most recently used comes first."""

    def claim_hardware(self, settings: Settings) -> Hardware:
        self.hardware = self.hardware or Hardware.claim(settings)
        self._on_claim()
        return self.hardware

    def open_data(
        self, settings: Settings, pins: dict[str, Any] | None, split_codes: Array | None
    ) -> Source:
        self._latest_data = self.data.open(settings, pins, split_codes)
        still_open = {id(data.in_use) for data in self.data.opened}
        self._engines = [cached for cached in self._engines if id(cached.key.source) in still_open]
        self._spare_models = {
            key: (model, source)
            for key, (model, source) in self._spare_models.items()
            if id(source) in still_open
        }
        return self._latest_data.source

    def make_model(
        self, settings: Settings, backend: Backend, source: Source
    ) -> tuple[keras.Model, Source]:
        data = self._latest_data
        model, its_source = self._spare_models.pop(_model_key(settings), (None, None))
        with self.keeping_kernels(settings):
            if model is None or its_source is not data.in_use:
                return make_model_and_source(settings, backend, source, data.for_model)
            with building(settings.seed, settings.backend.precision):
                return model, data.in_use

    def keep_model(self, settings: Settings, model: keras.Model, source: Source) -> None:
        """Building a small model takes a tenth of its trial."""
        is_as_built = is_ours(settings.model.target) and not settings.train.init_from
        has_room = len(self._spare_models) < _MOST_SPARE_MODELS
        if is_as_built and has_room and model.count_params() <= _LARGEST_SPARE_MODEL:
            self._spare_models[_model_key(settings)] = model, source

    def list_engines(self) -> list[CachedEngine]:
        return self._engines

    def make_room(self, model: keras.Model) -> None:
        room = _size(model)
        sizes = [_size(cached.engine.model) for cached in self._engines]
        while sizes and (len(sizes) >= _MOST_ENGINES or sum(sizes) + room > _MOST_PARAMETERS):
            del sizes[-1], self._engines[-1]
        if self._parameters_built > _MOST_PARAMETERS:
            gc.collect()  # A model is full of cycles, so nothing else frees its variables in time.
        self.engines_built += 1
        self._parameters_built += room

    def keep_engine(self, cached: CachedEngine) -> None:
        self._engines = [cached, *(other for other in self._engines if other is not cached)]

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
        return not self._user_state.has_changed() or is_marked_reusable(config.tree)

    @property
    def should_restart(self) -> bool:
        return self._cache.engines_built >= _MOST_ENGINES_IN_A_PROCESS

    def _seeded_state(self) -> object:
        numpy = np.random.get_state(legacy=False)["state"]
        draws = self._random_ops and (self._random_ops.made, self._random_ops.seedings)
        policy = keras.config.dtype_policy().name
        return random.getstate(), numpy["key"].tobytes(), numpy["pos"], draws, policy


def _size(model: keras.Model) -> int:
    return sum(int(weight.shape.num_elements()) for weight in model.weights)


def _model_key(settings: Settings) -> str:
    return repr((settings.model, settings.seed))


def _library_settings() -> object:
    return (
        *(keras.config.floatx(), keras.config.epsilon(), keras.config.image_data_format()),
        *(tf.config.optimizer.get_jit(), tf.config.optimizer.get_experimental_options()),
        tf.config.functions_run_eagerly(),
        tf.config.experimental.tensor_float_32_execution_enabled(),
    )
