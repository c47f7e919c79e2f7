"""The hardware choices that affect a run's results. Each is pinned, and made again on a resume."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from runner.backends import batch_shards
from runner.backends.backend import Backend
from runner.config.settings import BackendSettings, Settings, Switch
from runner.config.targets import instantiate
from runner.core.source import Source, source_extras
from runner.core.task import Task, task_extras
from runner.errors import ConfigError
from runner.nn.keras_internals import all_layers
from runner.nn.runtime_internals import can_limit_threads, uses_onednn
from runner.nn.tensorflow_internals import disable_op_determinism
from runner.store.provenance import processor, versions
from runner.training.adapter import adapter_of
from runner.training.state import StepConfig
from runner.usercode import from_python
from runner.utils.machine import available_cores
from runner.utils.terminal import format_count

_NOT_IN_XLA = re.compile(r"No registered '(\w+)' OpKernel for XLA_")
_NOT_DETERMINISTIC = re.compile(r"(?=.*determinis)(?=.*implementation).*", re.IGNORECASE)

_NUMERIC_LIBRARIES = ("tensorflow", "keras", "numpy")
_ARITHMETIC = "trialrun's step 4"  # Raise it with any change to how a step rounds.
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
        asked = settings.backend
        return cls(backend, threads, is_deterministic, asked.fast_paths, asked)

    def suits(self, settings: Settings) -> bool:
        """Whether `claim` would choose the same for these settings, in a new process."""
        return (settings.backend, _wanted_threads(settings)) == (self.asked, self.threads)

    def step_config(
        self, settings: Settings, model: keras.Model, task: Task, source: Source
    ) -> StepConfig:
        train = settings.train
        between_hooks = min(train.log_every, train.eval_every or train.log_every)
        is_compiled = adapter_of(task).is_models_own
        has_text = any(field.dtype == "string" for field in source.spec.fields.values())
        may_compile = not settings.debugs("eager", "numerics")
        tables = _sizes_of_tables(model)
        is_sparse = model.compiled or is_compiled or max([0, *tables]) >= _FEWEST_IN_A_SPARSE_TABLE
        # Such micro-batches are unrolled, and XLA would compile each and might overlap them.
        is_unrolled = bool(is_sparse and tables) and train.micro_batches > 1
        suits_xla = may_compile and not (has_text or is_unrolled)
        return StepConfig(
            micro_batches=train.micro_batches,
            most_batch_shards=self.threads if may_compile and self._may_shard(settings) else 1,
            fast_paths=self.fast_paths,
            l2=train.l2 > 0,
            clip=train.clip_norm is not None,
            ema=train.ema is not None,
            loss_scaling=settings.backend.precision == "mixed_float16",
            xla=may_compile and settings.backend.xla is True,
            may_switch_xla=suits_xla and self._may_switch_xla(settings, source),
            sparse_gradients=is_sparse,
            rnn_state_rows=train.batch_size if task_extras(task).stateful_rnn else 0,
            steps_per_call=max(_FEWEST_STEPS_PER_CALL, min(_MOST_STEPS_PER_CALL, between_hooks)),
        )

    def _may_shard(self, settings: Settings) -> bool:
        asked, backend, train = settings.backend, self.backend, settings.train
        rows = train.batch_size // train.micro_batches // self.threads
        return (
            (asked.batch_shards is True or self.threads <= batch_shards.MOST_THREADS)
            and asked.batch_shards is not False
            and asked.fast_paths
            and asked.xla is not True
            and (backend.device_kind, backend.replicas) == ("CPU", 1)
            and rows >= batch_shards.FEWEST_ROWS
            and not settings.distill.teacher  # It would be left with a single thread.
            and can_limit_threads()
        )

    def earlier_choices(self, settings: Settings) -> dict[str, Any]:
        """What `auto` chose from the traced step, if that was on this hardware."""
        pinned = settings.pinned
        is_same = (pinned.processor, pinned.devices) == (processor(), self.backend.devices)
        return {"xla": pinned.xla, "batch_shards": pinned.batch_shards} if is_same else {}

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
        is_single = backend.replicas == 1
        return settings.backend.xla == "auto" and is_of_one_shape and suits_device and is_single

    @property
    def description(self) -> str:
        return f"{self.backend.devices}, {format_count(self.threads, 'thread')}"

    @property
    def pins(self) -> dict[str, Any]:
        libraries = [f"{name} {versions().get(name)}" for name in _NUMERIC_LIBRARIES]
        arithmetic = _ARITHMETIC if self.fast_paths else f"{_ARITHMETIC} without fast paths"
        return {
            "processor": processor(),
            "devices": self.backend.devices,
            "replicas": self.backend.replicas,
            "libraries": ", ".join([*libraries, _describe_kernels(), arithmetic]),
            "threads": self.threads,
            "deterministic": self.is_deterministic,
        }


def _describe_kernels() -> str:
    """With the widest instructions, since virtual machines give different CPUs the same name."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    widest = [*extensions["baseline"], *extensions.get("found", ())][-1]
    return f"{'oneDNN' if uses_onednn() else 'Eigen'} on {widest}"


def _sizes_of_tables(model: keras.Model) -> list[int]:
    tables = (layer for layer in all_layers(model) if isinstance(layer, keras.layers.Embedding))
    return [table.input_dim * table.output_dim for table in tables]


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
