"""Making the model and its optimizer, and the engine around them."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras

from runner.backends.backend import Backend
from runner.backends.xla import is_small_on_one_cpu
from runner.config.settings import OptimizerSettings, Settings
from runner.config.targets import instantiate
from runner.core.spec import Spec
from runner.core.task import Task
from runner.errors import ConfigError, raise_all
from runner.factory.validation import require_callable
from runner.learners.learner import Learner
from runner.nn.tensorflow_internals import run_xla_kernels_in_order
from runner.nn.variables import select_trainable
from runner.training.engine import Engine
from runner.training.replica import Method
from runner.training.state import StepConfig
from runner.utils.user_code import is_stock

_DONE_BY_THE_ENGINE = {
    "learning_rate": "optimizer.lr",
    "use_ema": "train.ema",
    "ema_momentum": "train.ema",
    "ema_overwrite_frequency": "train.ema",
    "gradient_accumulation_steps": "train.micro_batches",
    "loss_scale_factor": "backend.precision",
}


@contextmanager
def building(seed: int, precision: str) -> Iterator[None]:
    # Layer names and initial weights must not depend on what this process built before.
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    keras.config.set_dtype_policy(precision)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def new_model(settings: Settings, spec: Spec) -> keras.Model:
    """Call while `building`."""
    model = instantiate("model", settings.model, spec=spec)
    require_callable(model, spec)
    return model


def float32_model(settings: Settings, spec: Spec) -> keras.Model:
    """A run's network as its learner rebuilt it, whatever precision it was trained in."""
    learner: Learner = instantiate("learner", settings.learner, steps=1)
    with building(settings.seed, "float32"):
        return learner.prepare(new_model(settings, spec), settings.pinned.plan or {})


def new_engine(
    settings: Settings,
    backend: Backend,
    model: keras.Model,
    task: Task,
    method: Method,
    step_config: StepConfig,
) -> Engine:
    with backend.strategy.scope():
        optimizer = _optimizer(settings.optimizer)
    if step_config.xla and step_config.fast_paths and is_small_on_one_cpu(model, backend):
        run_xla_kernels_in_order()
    trainable = select_trainable(model, settings.train.trainable)
    return Engine(backend, model, trainable, task, optimizer, step_config, method)


def _optimizer(settings: OptimizerSettings) -> keras.Optimizer:
    raise_all(
        f"optimizer.{argument} would work against the training step, which does this itself. Use "
        f"{setting}."
        for argument, setting in _DONE_BY_THE_ENGINE.items()
        if argument in settings.arguments
    )
    # The step sets the learning rate. This is only for a user's function that asks for it.
    offered = {} if is_stock(settings.target) else {"lr": settings.lr, "learning_rate": settings.lr}
    optimizer = instantiate("optimizer", settings, **offered)
    if not isinstance(getattr(optimizer, "learning_rate", None), keras.Variable):
        raise ConfigError(
            f"optimizer._target_ returned a {type(optimizer).__name__}. It must return a "
            "keras.Optimizer with a plain number as its rate. A schedule goes in decay."
        )
    return optimizer
