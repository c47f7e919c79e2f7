"""The hardware choices that affect a run's results. Each is pinned, and made again on a resume."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import keras
import tensorflow as tf

from runner.backends.backend import Backend
from runner.config.settings import BackendSettings, Settings, Switch
from runner.config.targets import instantiate, locate
from runner.core.source import Source, source_extras
from runner.core.task import Task, task_extras
from runner.errors import ConfigError
from runner.factory.network import building
from runner.nn.keras_internals import all_layers
from runner.nn.tensorflow_internals import disable_op_determinism
from runner.store.provenance import processor, versions
from runner.training.adapter import adapter_of
from runner.training.state import StepConfig
from runner.usercode import from_python
from runner.usercode.user_code import is_stock
from runner.utils.machine import available_cores
from runner.utils.terminal import format_count

_NOT_IN_XLA = re.compile(r"No registered '(\w+)' OpKernel for XLA_")
_NOT_DETERMINISTIC = re.compile(r"(?=.*determinis)(?=.*implementation).*", re.IGNORECASE)

_NUMERIC_LIBRARIES = ("tensorflow", "keras", "numpy")
_ARITHMETIC = "trialrun's step 2"  # Raise it with any change to how a step rounds.
_FEWEST_ROWS_IN_A_SHARD = 16
# Below this, one fused update of the whole table is faster than one of its rows.
_FEWEST_IN_A_SPARSE_TABLE = 1 << 20
_FEWEST_STEPS_PER_CALL, _MOST_STEPS_PER_CALL = 50, 500


def use_determinism(asked: Switch, device_kind: str) -> bool:
    """Return whether it is on. It holds for the whole process, so `false` has to undo it."""
    is_on = device_kind == "CPU" if asked == "auto" else asked
    if is_on:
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
            or_without_xla = ", or backend.xla=false" if "XLA" in said[0] else ""
            raise ConfigError(
                f'An op has no deterministic kernel. TensorFlow says: "{said[0].strip()}" '
                f"Set backend.deterministic=false{or_without_xla}."
            ) from error
        raise


@dataclass(frozen=True)
class Hardware:
    backend: Backend
    threads: int
    batch_shards: int
    """1, or the number of threads, if each thread computes its own part of every batch."""
    is_deterministic: bool
    fast_paths: bool
    asked: BackendSettings | None = None

    @classmethod
    def claim(cls, settings: Settings) -> Self:
        """Call before TensorFlow's first op."""
        threads = set_threads(settings)
        backend: Backend = instantiate("backend", settings.backend)
        from_python.unpack()
        is_deterministic = use_determinism(settings.backend.deterministic, backend.device_kind)
        is_sharded = _wants_batch_shards(settings, backend, threads) and _use_one_thread_per_op()
        shards = threads if is_sharded else 1
        return cls(
            backend,
            threads,
            shards,
            is_deterministic,
            settings.backend.fast_paths,
            settings.backend,
        )

    def suits(self, settings: Settings) -> bool:
        """Whether `claim` would choose the same for these settings, in a new process."""
        is_same = (settings.backend, _wanted_threads(settings)) == (self.asked, self.threads)
        is_sharded = self.batch_shards > 1
        return is_same and is_sharded == _wants_batch_shards(settings, self.backend, self.threads)

    def step_config(
        self, settings: Settings, model: keras.Model, task: Task, source: Source
    ) -> StepConfig:
        train = settings.train
        between_hooks = min(train.log_every, train.eval_every or train.log_every)
        extras, is_compiled = source_extras(source), adapter_of(task).is_models_own
        has_text = any(field.dtype == "string" for field in source.spec.fields.values())
        is_regular = not (has_text or extras.has_varying_shapes or extras.batch_size)
        # A user's loss may compare a batch's rows.
        may_shard = is_regular and (not is_compiled or settings.backend.batch_shards is True)
        may_compile = not settings.debugs("eager", "numerics")
        return StepConfig(
            micro_batches=train.micro_batches,
            batch_shards=self.batch_shards if may_shard else 1,
            fast_paths=self.fast_paths,
            l2=train.l2 > 0,
            clip=train.clip_norm is not None,
            ema=train.ema is not None,
            loss_scaling=settings.backend.precision == "mixed_float16",
            xla=may_compile and settings.backend.xla is True,
            may_switch_xla=may_compile and not has_text and self._may_switch_xla(settings, source),
            sparse_gradients=model.compiled or is_compiled or _has_large_table(model),
            rnn_state_rows=train.batch_size if task_extras(task).stateful_rnn else 0,
            steps_per_call=max(_FEWEST_STEPS_PER_CALL, min(_MOST_STEPS_PER_CALL, between_hooks)),
        )

    def pinned_xla(self, settings: Settings) -> bool | None:
        """What `auto` chose earlier, if that was on this hardware."""
        pinned = settings.pinned
        is_same = (pinned.processor, pinned.devices) == (processor(), self.backend.devices)
        return pinned.xla if is_same else None

    def _may_switch_xla(self, settings: Settings, source: Source) -> bool:
        extras, backend = source_extras(source), self.backend
        is_of_one_shape = not extras.has_varying_shapes or (
            extras.only_rows_vary
            and not any(None in field.shape for field in source.spec.fields.values())
        )
        # On a GPU, XLA lacks deterministic kernels for some ops, so `fit` too leaves it off then.
        suits_device = backend.device_kind == "CPU" or (
            backend.device_kind == "GPU" and not self.is_deterministic
        )
        is_whole = backend.replicas == self.batch_shards == 1
        return settings.backend.xla == "auto" and is_of_one_shape and suits_device and is_whole

    @property
    def description(self) -> str:
        text = f"{self.backend.devices}, {format_count(self.threads, 'thread')}"
        return f"{text}, one for each batch shard" if self.batch_shards > 1 else text

    @property
    def pins(self) -> dict[str, Any]:
        libraries = [f"{name} {versions().get(name)}" for name in _NUMERIC_LIBRARIES]
        arithmetic = _ARITHMETIC if self.fast_paths else f"{_ARITHMETIC} without fast paths"
        return {
            "processor": processor(),
            "devices": self.backend.devices,
            "replicas": self.backend.replicas,
            "libraries": ", ".join([*libraries, arithmetic]),
            "threads": self.threads,
            "batch_shards": self.batch_shards,
            "deterministic": self.is_deterministic,
        }


def _has_large_table(model: keras.Model) -> bool:
    return any(
        isinstance(layer, keras.layers.Embedding)
        and layer.input_dim * layer.output_dim >= _FEWEST_IN_A_SPARSE_TABLE
        for layer in all_layers(model)
    )


def _wanted_threads(settings: Settings) -> int:
    earlier = settings.pinned.threads if settings.pinned.processor == processor() else None
    return settings.backend.threads or earlier or available_cores()


def set_threads(settings: Settings) -> int:
    asked, wanted = settings.backend.threads, _wanted_threads(settings)
    with suppress(RuntimeError):  # TensorFlow fixes the threads at a process's first op.
        tf.config.threading.set_intra_op_parallelism_threads(wanted)
        tf.config.threading.set_inter_op_parallelism_threads(wanted)
    variable = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    by_default = (variable.isdecimal() and int(variable)) or available_cores()
    threads: int = tf.config.threading.get_intra_op_parallelism_threads() or by_default
    if asked not in (None, threads):
        raise ConfigError(
            f"backend.threads={asked} cannot be set: TensorFlow already runs with {threads} in "
            "this process. Start a new one, or leave backend.threads out."
        )
    return threads


def _use_one_thread_per_op() -> bool:
    """Ask for that, and return whether it is in force."""
    with suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(1)
    return bool(tf.config.threading.get_intra_op_parallelism_threads() == 1)


def _wants_batch_shards(settings: Settings, backend: Backend, threads: int) -> bool:
    pinned, train, asked = settings.pinned, settings.train, settings.backend.batch_shards
    rows, spare = divmod(train.batch_size, threads)
    return (
        settings.backend.fast_paths
        and not (pinned.batch_shards == 1 and pinned.processor in (None, processor()))
        and (backend.device_kind, backend.replicas, train.micro_batches) == ("CPU", 1, 1)
        and settings.backend.xla is not True
        and settings.backend.precision == "float32"
        and is_stock(settings.learner.target)
        and is_stock(settings.task.target)  # A loss of the user's may compare a batch's rows.
        and not settings.distill.teacher  # It might be left with a single thread.
        and rows >= _FEWEST_ROWS_IN_A_SHARD
        and not spare
        and threads > 1
        and (threads <= _max_batch_shards(settings) if asked == "auto" else asked)
    )


def _max_batch_shards(settings: Settings) -> int:
    """What the model's function declares: a count, or a function of the model's settings."""
    target = settings.model.target
    with building(settings.seed, settings.backend.precision):  # Its import may make layers.
        declared = getattr(locate("model", target), "max_batch_shards", 1)
    most = declared(settings.model.arguments) if callable(declared) else declared
    if type(most) is not int or most < 1:
        raise ConfigError(f"{target}.max_batch_shards gives {most!r}. Make it 1, 2 or more.")
    return most
