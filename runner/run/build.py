"""From a config to the parts of a run. Below this step there are only plain, typed arguments."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import keras
import tensorflow as tf

from runner.backends import xla
from runner.backends.backend import Backend, use_threads
from runner.config.config import Config
from runner.config.settings import OptimizerSettings, Pinned, Settings, TrainSettings
from runner.diagnostics.debugging import OneBatch, debugging
from runner.environment import available_cores
from runner.errors import ConfigError, DataError, did_you_mean, raise_all
from runner.hooks.evaluation import Evaluation
from runner.hooks.summary import Summary
from runner.hooks.users import UsersHook
from runner.record.origin import processor, versions
from runner.run.exactness import environment_digest
from runner.run.teamwork import naming_lost_workers, require_same_run
from runner.source import Source, steps_per_epoch
from runner.targets import blamed_on, instantiate
from runner.tasks.task import Task
from runner.training.engine import Engine, Structure
from runner.training.predictor import Predictor
from runner.training.schedules import Schedule, Timeline, with_warmup
from runner.training.trainer import Recipe, Trainer
from runner.training.variables import select_trainable

# Evaluation keeps no activations, so it has room for larger batches than training.
_EVALUATION_BATCH_FACTOR = 4
_DONE_BY_THE_ENGINE = {
    "learning_rate": "optimizer.lr",
    "use_ema": "train.ema",
    "ema_momentum": "train.ema",
    "ema_overwrite_frequency": "train.ema",
    "gradient_accumulation_steps": "train.micro_batches",
    "loss_scale_factor": "backend.precision",
}


@dataclass(frozen=True)
class Build:
    config: Config
    """With all that was worked out here pinned in it."""
    trainer: Trainer
    task: Task
    evaluation: Evaluation
    decay: Schedule
    hooks: list[UsersHook]
    length: int
    steps_per_epoch: int

    @property
    def backend(self) -> Backend:
        return self.trainer.engine.backend

    def exportable_model(self) -> keras.Model:
        """The model as it stands, computing in float32 whatever it was trained in."""
        settings, model = self.config.settings, self.trainer.engine.model
        if settings.backend.precision == "float32":
            return model
        with _building_model(settings.seed, "float32"):
            plain = instantiate("model", settings.model, spec=self.trainer.source.spec)
            _require_fit(plain, self.trainer.source, self.task)
        plain.set_weights(model.get_weights())
        return plain

    def trace(self) -> None:
        """Build the step's graph now, so that a model that cannot train is refused up front."""
        if not self.config.settings.debugs("eager"):
            with blamed_on("The model cannot be trained on this data"):
                self.trainer.trace()


@contextmanager
def ready(config: Config, *, warm: Build | None = None, sharing: int = 1) -> Iterator[Build]:
    """A traced build, to be trained while this is entered."""
    with naming_lost_workers(config):
        built = build(config, warm=warm, sharing=sharing)
        with debugging(config.settings):
            built.trace()
            yield built


def build(config: Config, *, warm: Build | None = None, sharing: int = 1) -> Build:
    """Make every part of a run.

    `warm` is an earlier build that differed only in the graph's inputs, whose data and compiled
    graphs are taken over. `sharing` is how many runs are expected to do so.
    """
    settings, train = config.settings, config.settings.train
    threads = _threads(settings)
    backend: Backend = instantiate("backend", settings.backend)
    _require_even_shares(train, backend)
    if deterministic := _is_deterministic(settings, backend):
        tf.config.experimental.enable_op_determinism()
    with backend.team.chief_first():
        source: Source = warm.trainer.source if warm else instantiate("data", settings.data)
    _require_usable(settings, source)
    require_same_run(config, source.digest, backend.team)
    if settings.debugs("overfit") and not warm:
        source = OneBatch(source)
    epoch = steps_per_epoch(source.size("train"), train.batch_size)
    length = train.length(epoch)
    # Only the chief is sure to see the folder, and so the length that the schedule was made for.
    timeline = _timeline(
        settings, backend.team.gather(settings.pinned.schedule_steps or length)[0], epoch
    )
    decay: Schedule = instantiate("decay", settings.decay, timeline=timeline)
    task: Task = instantiate("task", settings.task, spec=source.spec)
    hooks = [UsersHook.build(name, each, source.spec) for name, each in settings.hooks.items()]
    scores = ["val/loss", *(f"val/{name}" for name in task.metrics)]
    _require_objectives(
        settings, [*Summary.metrics, *scores, *(name for each in hooks for name in each.metrics)]
    )
    _require_validation(settings, source, decay)

    engine = _engine(settings, backend, source, task, length * sharing)
    if warm and warm.trainer.engine.structure == engine.structure:
        warm.trainer.engine.set_state(engine.get_state())
        engine, evaluation = warm.trainer.engine, warm.evaluation
    else:
        batch_size = _EVALUATION_BATCH_FACTOR * train.batch_size // train.micro_batches
        evaluation = Evaluation(Predictor(engine, backend, batch_size), source)
    trainer = Trainer(engine, source, _recipe(settings, with_warmup(decay, timeline.warmup)))

    pinned = Pinned(
        data_digest=source.digest,
        steps_per_epoch=epoch,
        schedule_steps=timeline.total,
        processor=processor(),
        devices=backend.devices,
        replicas=backend.replicas,
        precision=settings.backend.precision,
        libraries=", ".join(
            f"{name} {versions().get(name)}" for name in ("tensorflow", "keras", "numpy")
        ),
        threads=threads,
        deterministic=deterministic,
        environment=environment_digest(config),
        xla=engine.structure.xla,
    )
    config = config.updated({"pinned": pinned.model_dump()})
    return Build(config, trainer, task, evaluation, decay, hooks, length, epoch)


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


def _require_even_shares(train: TrainSettings, backend: Backend) -> None:
    parts = backend.replicas * train.micro_batches
    if spare := train.batch_size % parts:
        each = f", with {train.micro_batches} micro-batches each" if train.micro_batches > 1 else ""
        raise ConfigError(
            f"train.batch_size={train.batch_size} does not split evenly over {backend.replicas} "
            f"devices{each}. Try train.batch_size={train.batch_size + parts - spare}."
        )


def _is_deterministic(settings: Settings, backend: Backend) -> bool:
    asked = settings.backend.deterministic
    return backend.device_kind == "CPU" if asked == "auto" else asked


def _require_usable(settings: Settings, source: Source) -> None:
    if settings.pinned.data_digest not in (None, source.digest):
        raise ConfigError(
            f"The data has changed: its digest was {settings.pinned.data_digest:.12} and is now "
            f"{source.digest:.12}. Name the original with data.path, or start a new run."
        )
    if (examples := source.size("train")) < settings.train.batch_size:
        raise DataError(
            f"There are {examples} training examples, too few for one batch of "
            f"train.batch_size={settings.train.batch_size}. Use a smaller batch, or more data."
        )


def _timeline(settings: Settings, total: int, epoch: int) -> Timeline:
    decay = settings.decay
    warmup = decay.warmup_steps or round((decay.warmup_epochs or 0) * epoch)
    return Timeline(total, epoch, warmup)


def _require_objectives(settings: Settings, known: list[str]) -> None:
    for metric in settings.objective.metric:
        if metric not in known:
            hint = did_you_mean(metric, known)
            if settings.hooks:
                hint += " If a hook logs it, list it in that hook's attribute `metrics`."
            raise ConfigError(f"objective.metric={metric} is not a metric of this run. {hint}")


def _require_validation(settings: Settings, source: Source, decay: Schedule) -> None:
    metric = settings.objective.first.metric
    followers = {
        "train.patience": settings.train.patience,
        "decay=plateau": hasattr(decay, "observe"),
        "A sweep": settings.sweep,
    }
    follower = next(filter(followers.get, followers), None)
    if follower and metric.startswith("val/") and not source.size("val"):
        raise ConfigError(
            f"{follower} follows {metric}, but there are no validation examples. Raise "
            "data.val_fraction, or set objective.metric=train/loss."
        )


def _engine(
    settings: Settings, backend: Backend, source: Source, task: Task, length: int
) -> Engine:
    with _building_model(settings.seed, settings.backend.precision), backend.strategy.scope():
        model = instantiate("model", settings.model, spec=source.spec)
        _require_fit(model, source, task)
        optimizer = _optimizer(settings.optimizer)
    trainable = select_trainable(model, settings.train.trainable)
    structure = replace(_structure(settings), xla=_uses_xla(settings, backend, model, length))
    return Engine(backend, model, trainable, task, optimizer, structure)


@contextmanager
def _building_model(seed: int, precision: str) -> Iterator[None]:
    # Layer names and initial weights must not depend on what this process built before.
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    keras.config.set_dtype_policy(precision)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def _require_fit(model: object, source: Source, task: Task) -> None:
    if not isinstance(model, keras.Model):
        raise ConfigError(
            f"model._target_ returned a {type(model).__name__}. It must return a keras.Model."
        )
    spec = source.spec
    with blamed_on(f"The model does not take the data's inputs of shape {spec.input_shape}"):
        outputs = model(keras.Input(spec.input_shape, dtype=spec.input_dtype))
    found = outputs.shape[1:] if isinstance(outputs, keras.KerasTensor) else "several tensors"
    if found != task.output_shape:
        raise ConfigError(
            f"For each example the model gives {found}, but the data needs {task.output_shape}. "
            "Give its last layer spec.outputs units."
        )


def _optimizer(settings: OptimizerSettings) -> keras.Optimizer:
    raise_all(
        f"optimizer.{argument} would work against the training step, which does this itself. Use "
        f"{setting}."
        for argument, setting in _DONE_BY_THE_ENGINE.items()
        if argument in settings.arguments
    )
    return instantiate("optimizer", settings)


def _structure(settings: Settings) -> Structure:
    train = settings.train
    return Structure(
        micro_batches=train.micro_batches,
        l2=train.l2 > 0,
        clip=train.clip_norm is not None,
        average=train.ema is not None,
        loss_scaling=settings.backend.precision == "mixed_float16",
    )


def _uses_xla(settings: Settings, backend: Backend, model: keras.Model, length: int) -> bool:
    pinned = settings.pinned
    if settings.debugs("eager", "numerics"):
        return False
    if settings.backend.xla != "auto":
        return settings.backend.xla
    if pinned.xla is not None and (pinned.processor, pinned.devices) == (
        processor(),
        backend.devices,
    ):
        return pinned.xla
    return xla.pays_off(model, backend, length)


def _recipe(settings: Settings, schedule: Schedule) -> Recipe:
    train = settings.train
    return Recipe(
        seed=settings.seed,
        batch_size=train.batch_size,
        lr=settings.optimizer.lr,
        schedule=schedule,
        l2=train.l2,
        clip_norm=train.clip_norm,
        average_decay=train.ema,
    )
