"""Bringing a warm engine to the next trial's step 0."""

from collections.abc import Callable
from contextlib import nullcontext

from runner.config.config import Config
from runner.core.source import Array
from runner.nn.tensorflow_internals import keeping_kernels
from runner.run.starting import Start
from runner.training.engine import Engine
from runner.utils import user_code

_MOST_BYTES_KEPT = 8 << 20


class EngineReuse:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._first_weights: dict[int, list[Array]] = {}
        """The initial weights by seed. Building a small model takes a tenth of its trial."""

    def restart(self, config: Config, build: Callable[[], Start]) -> Start:
        """Give the engine the weights of the model that `build` makes."""
        settings, known = config.settings, self._first_weights
        is_stock = not user_code.is_named_in(config.tree)
        follows_seed = is_stock and not settings.train.init_from
        if follows_seed and settings.seed in known:
            self._engine.start_again(known[settings.seed])
            return Start(self._engine.model, self._engine.task)
        with keeping_kernels() if is_stock and settings.backend.fast_paths else nullcontext():
            start = build()
        self._engine.start_again(weights := start.model.get_weights())
        size = sum(values.nbytes for values in weights)
        if follows_seed and size * (len(known) + 1) <= _MOST_BYTES_KEPT:
            known[settings.seed] = weights
        return start
