"""What a sweep's worker keeps between its jobs, and whether it is fit for the next one."""

import random
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf

from runner.config.config import Config
from runner.config.settings import Settings
from runner.core.source import Source
from runner.factory.network import building, model_and_source
from runner.nn.tensorflow_internals import RandomOps
from runner.run.hardware import Hardware
from runner.usercode import from_python
from runner.usercode.user_code import is_ours, is_stock, is_vouched_for, targets_in
from runner.usercode.user_state import UserState
from runner.workers.data_reuse import KeptData, OpenedData
from runner.workers.engine_reuse import KeptEngines

# TensorFlow never gives back all the memory of a graph.
_MOST_ENGINES_IN_A_PROCESS = 200
_MOST_SPARE_MODELS, _LARGEST_SPARE_MODEL = 64, 100_000


@dataclass
class Warm:
    """A run that is on its own gets an empty one, so that both are built by the same steps."""

    hardware: Hardware | None = None
    data: KeptData = field(default_factory=KeptData)
    engines: KeptEngines = field(default_factory=KeptEngines)
    random_ops: RandomOps | None = None
    _spare_models: dict[str, tuple[keras.Model, Source]] = field(default_factory=dict)

    def claim(self, settings: Settings) -> Hardware:
        self.hardware = self.hardware or Hardware.claim(settings)
        return self.hardware

    def model_and_source(self, settings: Settings, data: OpenedData) -> tuple[keras.Model, Source]:
        self._forget_closed_data()
        model, source = self._spare_models.pop(_model_key(settings), (None, None))
        with self.keeping_kernels(settings):
            if model is None or source is not data.in_use:
                return model_and_source(
                    settings, self.claim(settings).backend, data.source, data.for_model
                )
            with building(settings.seed, settings.backend.precision):
                return model, data.in_use

    def spare(self, settings: Settings, model: keras.Model, source: Source) -> None:
        """Keep a model that was only read. Building a small one takes a tenth of its trial."""
        is_as_built = is_ours(settings.model.target) and not settings.train.init_from
        has_room = len(self._spare_models) < _MOST_SPARE_MODELS
        if is_as_built and has_room and model.count_params() <= _LARGEST_SPARE_MODEL:
            self._spare_models[_model_key(settings)] = model, source

    def _forget_closed_data(self) -> None:
        sources = [data.in_use for data in self.data.opened]
        self.engines.forget_all_but(sources)
        for key, (_, source) in list(self._spare_models.items()):
            if id(source) not in map(id, sources):
                del self._spare_models[key]

    def keeping_kernels(self, settings: Settings) -> AbstractContextManager[None]:
        may_keep = settings.backend.fast_paths
        return self.random_ops.keeping_kernels() if may_keep and self.random_ops else nullcontext()


class WorkerProcess:
    def __init__(self) -> None:
        self._random_ops = RandomOps.watched()
        self._user_state = UserState(_library_settings, self._seeded_state)
        self._user_state.install()
        self.is_used = False
        self._warm = Warm(data=KeptData(self._user_state.reading_data), random_ops=self._random_ops)

    def warm_for(self, config: Config) -> Warm:
        """Call once the job's code can be imported, and before it is."""
        self.is_used = True
        own = (target for target in targets_in(config.tree) if not is_stock(target))
        self._user_state.installed |= {target.rpartition(".")[0] for target in own}
        if from_python.is_live():
            self._user_state.watch(sys.modules[from_python.MODULE])
        return self._warm

    def suits(self, config: Config) -> bool:
        """TensorFlow fixes its devices and threads at a process's first op."""
        with self._warm.keeping_kernels(config.settings):
            return not self._warm.hardware or self._warm.hardware.suits(config.settings)

    def is_as_new_for(self, config: Config) -> bool:
        """Whether a trial would find the user's modules as they would be in a new process."""
        data, settings = self._warm.data, config.settings
        if self._user_state.holds_data and not (
            data.times_opened == 1 and data.find(settings, settings.pinned.data)
        ):
            return False
        return not self._user_state.has_changed() or is_vouched_for(config.tree)

    @property
    def is_worn_out(self) -> bool:
        return self._warm.engines.built >= _MOST_ENGINES_IN_A_PROCESS

    def _seeded_state(self) -> object:
        numpy = np.random.get_state(legacy=False)["state"]
        draws = self._random_ops and (self._random_ops.made, self._random_ops.seedings)
        policy = keras.config.dtype_policy().name
        return random.getstate(), numpy["key"].tobytes(), numpy["pos"], draws, policy


def _model_key(settings: Settings) -> str:
    return repr((settings.model, settings.seed))


def _library_settings() -> object:
    return (
        *(keras.config.floatx(), keras.config.epsilon(), keras.config.image_data_format()),
        *(tf.config.optimizer.get_jit(), tf.config.optimizer.get_experimental_options()),
        tf.config.functions_run_eagerly(),
        tf.config.experimental.tensor_float_32_execution_enabled(),
    )
