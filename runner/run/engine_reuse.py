"""Bringing a warm engine to the next trial's step 0."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from tensorflow.python.eager.context import context

from runner.config.config import Config
from runner.core.source import Array
from runner.nn.fast_paths import overriding
from runner.run.starting import Start
from runner.training.engine import Engine
from runner.utils import user_code

_MOST_BYTES_KEPT = 8 << 20


class EngineReuse:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._first_weights: dict[int, list[Array]] = {}
        """By seed. To build a small model for them takes a tenth of its trial."""

    def restart(self, config: Config, build: Callable[[], Start]) -> Start:
        """Give the engine the weights of the model that `build` makes."""
        settings, known = config.settings, self._first_weights
        is_stock = not user_code.is_named_in(config.tree)
        follows_seed = is_stock and not settings.train.init_from
        if follows_seed and settings.seed in known:
            self._engine.start_again(known[settings.seed])
            return Start(self._engine.model)
        with _keeping_kernels() if is_stock else nullcontext():
            start = build()
        self._engine.start_again(weights := start.model.get_weights())
        size = sum(each.nbytes for each in weights)
        if follows_seed and size * (len(known) + 1) <= _MOST_BYTES_KEPT:
            known[settings.seed] = weights
        return start


@contextmanager
def _keeping_kernels() -> Iterator[None]:
    """For a model that draws nothing from `tf.random`.

    To reseed its own random ops, TensorFlow forgets every op and graph that it has made ready.
    Making them again would take a fifth of a small trial.
    """
    with ExitStack() as stack:
        for method in ("clear_kernel_cache", "_set_global_seed"):
            stack.enter_context(overriding(context(), method, lambda *_: None))
        yield
