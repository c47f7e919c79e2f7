"""Following the scalars that the user's code writes with `tf.summary`, in graphs as well."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

import tensorflow as tf
from tensorflow.python.ops import summary_ops_v2

_SECTIONS = {"train": "train/", "training": "train/", "test": "test/", "testing": "test/"}
_SECTIONS |= dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val/")


@contextmanager
def following_scalars(record: Callable[[int, dict[str, float]], None]) -> Iterator[None]:
    """Pass on each scalar that is written. A writer's folder gives `train/`, `val/` or `test/`."""
    create, write = tf.summary.create_file_writer, tf.summary.write
    folders: dict[int, str] = {}
    places = defaultdict[str, list[object]](list)
    raised: list[BaseException] = []

    def create_file_writer(logdir: Any, *args: Any, **kwargs: Any) -> Any:
        writer = create(logdir, *args, **kwargs)
        if isinstance(logdir, str):
            folders[id(writer)] = os.path.normpath(logdir)
        return writer

    def name_scalar(tag: str) -> str:
        writer = id(summary_ops_v2._summary_state.writer)
        if not re.match(r"(train|val|test)[_/]", tag):
            tag = _SECTIONS.get(os.path.basename(folders.get(writer, "")).lower(), "") + tag
        if (place := folders.get(writer, writer)) not in places[tag]:
            places[tag].append(place)
        return f"{tag}_{index + 1}" if (index := places[tag].index(place)) else tag

    def write_and_record(
        tag: Any, tensor: Any, step: Any = None, metadata: Any = None, name: Any = None
    ) -> Any:
        is_written = write(tag, tensor, step, metadata, name)
        kind = metadata.plugin_data.plugin_name if hasattr(metadata, "plugin_data") else None
        if kind != "scalars" or summary_ops_v2._summary_state.writer is None or _is_from_keras():
            return is_written
        metric, step = (
            name_scalar(tag),
            tf.summary.experimental.get_step() if step is None else step,
        )

        def pass_on(is_written: Any, step: Any, value: Any) -> None:
            try:
                if is_written:
                    record(int(step), {metric: float(value)})
            except BaseException as error:
                raised[:] = [error]
                raise

        if tf.executing_eagerly():
            pass_on(is_written, step, tensor)
        elif step is not None:
            tf.numpy_function(pass_on, [is_written, step, tensor], [])
        return is_written

    ours: Any = {"create_file_writer": create_file_writer, "write": write_and_record}
    with patch.multiple(tf.summary, **ours), patch.multiple(tf.compat.v2.summary, **ours):
        try:
            yield
        except tf.errors.OpError:
            if raised:  # A graph turns whatever Python raises into an error of its own.
                raise raised[0] from None
            raise


def _is_from_keras() -> bool:
    """Whether it is Keras's TensorBoard callback that writes, which only repeats the logs."""
    frame = sys._getframe(2)
    while frame.f_back and _module_of(frame).startswith(("tensorboard.", "tensorflow.")):
        frame = frame.f_back
    return _module_of(frame).startswith("keras.")


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
