"""The `debug=` modes that change how the step runs or what it is fed, and the profiler."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import tensorflow as tf

from runner.config.settings import Settings
from runner.core.hook import Report
from runner.core.source import Source, Stream
from runner.core.status import EXIT_DIVERGED, Status, Stop
from runner.store.folder import TENSORBOARD, Folder
from runner.training.interface import Batches
from runner.training.loop import Hooks, Scheduled
from runner.training.trainer import Trainer
from runner.usercode.user_code import is_user_file
from runner.utils.terminal import readable_path, say

Loop = Callable[[Trainer, int, Hooks], Stop]

_STACK_HEIGHT = 60
_LONGEST_PATH = 1000


@contextmanager
def debugging(settings: Settings) -> Iterator[None]:
    """Enter before the step is traced."""
    with ExitStack() as stack:
        if settings.debugs("eager"):
            stack.enter_context(eagerly())
        if settings.debugs("numerics"):
            tf.debugging.enable_check_numerics(_STACK_HEIGHT, _LONGEST_PATH)
            stack.callback(tf.debugging.disable_check_numerics)
        yield


@contextmanager
def eagerly() -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def catch_numerics(train: Loop) -> Loop:
    """The loop, a step at a time, ending as diverged where a checked op fails."""

    def loop(trainer: Trainer, length: int, hooks: Hooks) -> Stop:
        every_step = Scheduled(lambda report: None, [1])
        try:
            logging_hooks = [*hooks.logging_hooks, every_step]
            return train(trainer, length, replace(hooks, logging_hooks=logging_hooks))
        except tf.errors.InvalidArgumentError as error:
            if "Detected Infinity or NaN" not in error.message:
                raise
            reason = f"at step {hooks.first_step + trainer.step + 1}, {_culprit(error.message)}"
            return Stop(reason, Status.DIVERGED, EXIT_DIVERGED)

    return loop


def _culprit(message: str) -> str:
    op = re.search(r'of (?:graph|eagerly-executing) op "(\w+)"', message)
    node = re.search(r"\{\{node (\S+?)/CheckNumerics", message)
    frames = re.findall(r"(\S.*?\.py) \(L(\d+)\)", message)
    users = [f"{file}, line {line}" for file, line in frames if is_user_file(file.lstrip("|->+ "))]
    where = f" in {node[1]}" if node else ""
    if users:
        where += f" at {users[-1].lstrip('|->+ ')}"
    culprit = f"the op {op[1] if op else '?'}{where} made a NaN or an infinity"
    if op and op[1] == "Const" and "SparseSoftmaxCrossEntropy" in where:
        return f"{culprit}, as it does if deterministic. Add backend.deterministic=false"
    return culprit


def repeat_first_batch(source: Source) -> Source:
    """A copy whose training stream is its first batch, again and again."""

    @cache
    def first(batch_size: int, seed: int) -> Stream:
        return _Repeated(source.stream(step=0, batch_size=batch_size, seed=seed).take(1))

    repeating = copy.copy(source)
    vars(repeating)["stream"] = lambda *, step, batch_size, seed: first(batch_size, seed)
    return repeating


@dataclass(frozen=True)
class _Repeated:
    batch: Batches

    def take(self, count: int) -> dict[str, Any]:
        return {
            name: values * count if isinstance(values, list) else values.repeat(count, axis=0)
            for name, values in self.batch.items()
        }


@contextmanager
def profiling(span: tuple[int, int] | None, step: int, folder: Folder) -> Iterator[list[Scheduled]]:
    """The hooks that profile the steps of `span`, both included, for a run that is at `step`."""
    if span is None or step >= span[1]:
        yield []
        return
    (first, last), directory = span, folder.path / TENSORBOARD / "train"
    with ExitStack() as running:

        def start() -> None:
            running.callback(
                say, f"The profile is in {readable_path(directory / 'plugins' / 'profile')}."
            )
            running.enter_context(tf.profiler.experimental.Profile(str(directory)))

        def hook(report: Report) -> None:
            if report.stage_step == first - 1 and not report.stop:
                start()
            elif report.stage_step == last:
                running.close()

        if step >= first - 1:
            start()
        yield [Scheduled(hook, steps=[first - 1, last], always=True)]
