"""TensorFlow's profiler, over a span of steps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import tensorflow as tf

from runner.core.hook import Report
from runner.store.folder import TENSORBOARD, Folder
from runner.training.loop import Scheduled
from runner.utils.terminal import readable_path, say


@contextmanager
def profiling(span: tuple[int, int] | None, step: int, folder: Folder) -> Iterator[list[Scheduled]]:
    """The hooks that profile the steps of `span`, both included, for a run that is at `step`."""
    if span is None or step >= span[1]:
        yield []
        return
    (first, last), place = span, folder.path / TENSORBOARD / "train"
    with ExitStack() as running:

        def start() -> None:
            running.callback(
                say, f"The profile is in {readable_path(place / 'plugins' / 'profile')}."
            )
            running.enter_context(tf.profiler.experimental.Profile(str(place)))

        def hook(report: Report) -> None:
            if report.step == first - 1 and not report.stop:
                start()
            elif report.step == last:
                running.close()

        if step >= first - 1:
            start()
        yield [Scheduled(hook, steps=[first - 1, last], always=True)]
