"""A run's TensorBoard files. Like MLflow's record, they are a copy of the folder's own.

Each start writes them anew up to its checkpoint, so no step is ever in them twice.
"""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import tensorflow as tf
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.histogram_pb2 import HistogramProto
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from runner.core.batch import select
from runner.core.hook import Report
from runner.store import journal
from runner.store.folder import CONFIG, TENSORBOARD, Folder
from runner.store.histograms import Stored
from runner.training.trainer import Trainer

# TensorBoard lays the series of one tag over each other when they come from different folders.
_SERIES = {"train": "train", "val": "validation", "test": "test"}
_SAMPLES = 8
_SECONDS_BETWEEN_FLUSHES = 5


class TensorBoard:
    def __init__(self, folder: Folder, trainer: Trainer, step: int) -> None:
        self._folder, self._trainer, self._first_step = folder, trainer, step
        self._writers: dict[str, EventFileWriter] = {}
        self._stack = ExitStack()
        self._written: set[str] = set()
        """The metrics at the step where this start began. A repeated finish reports them again."""

    def __enter__(self) -> Self:
        for file in (self._folder.path / TENSORBOARD).glob("*/events.out.tfevents.*"):
            file.unlink()
        step = self._first_step
        self._describe()
        for entry in sorted(journal.read(self._folder.journal), key=lambda entry: entry.step):
            if entry.step <= step:
                self.add_scalars(entry.step, entry.metrics, entry.time)
            if entry.step == step:
                self._written.update(entry.metrics)
        for earlier, histograms in self._folder.histograms.read(up_to=step):
            self.add_histograms(earlier, histograms)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def __call__(self, report: Report) -> None:
        self.add_scalars(report.step, report.metrics)

    def add_scalars(
        self, step: int, metrics: Mapping[str, float], when: float | None = None
    ) -> None:
        by_series: dict[str, list[Any]] = {}
        for name, value in metrics.items():
            if step != self._first_step or name not in self._written:
                section, _, rest = name.partition("/")
                tag = rest if section in _SERIES else name
                values = by_series.setdefault(_SERIES.get(section, "train"), [])
                values.append(Summary.Value(tag=tag, simple_value=value))
        for series, values in by_series.items():
            self._add(step, series, when, summary=Summary(value=values))

    def add_histograms(self, step: int, histograms: Stored) -> None:
        values = []
        for name, (low, high, counts) in histograms.items():
            limits = np.linspace(low, high, len(counts) + 1)[1:]
            histogram = HistogramProto(
                min=low, max=high, num=sum(counts), bucket_limit=limits, bucket=counts
            )
            values.append(Summary.Value(tag=name, histo=histogram))
        self._add(step, summary=Summary(value=values))

    def add_images(self, step: int, pngs: Mapping[str, bytes]) -> None:
        for name, png in pngs.items():
            height, width, _ = tf.io.decode_png(png).shape
            image = Summary.Image(height=height, width=width, encoded_image_string=png)
            self._add(step, summary=Summary(value=[Summary.Value(tag=name, image=image)]))

    def _describe(self) -> None:
        """The graph, the config and the model as text, and some training examples."""
        model, source = self._trainer.engine.model, self._trainer.source
        traced = self._trainer.engine.trace_model(source.spec) or self._trainer.trace()
        if traced:
            self._add(0, graph_def=traced.graph.as_graph_def().SerializeToString())
        weights = "\n".join(f"{weight.path} {tuple(weight.shape)}" for weight in model.weights)
        config = (self._folder.path / CONFIG).read_text("utf-8")
        for tag, text in {"config": config, "model": weights}.items():
            self._add(0, summary=text_pb(tag, "    " + text.replace("\n", "\n    ")))
        for key, samples in select(next(source.batches("train", _SAMPLES)), "inputs").items():
            if samples.ndim == 4 and samples.shape[-1] in (1, 3, 4) and samples.dtype != object:
                row = np.nan_to_num(np.concatenate(samples[:_SAMPLES], axis=1).astype(np.float32))
                pixels = (255 * (row - row.min()) / (np.ptp(row) or 1)).astype(np.uint8)
                tag = key.replace("inputs", "examples", 1)
                self.add_images(0, {tag: tf.io.encode_png(pixels).numpy()})

    def _add(
        self, step: int, series: str = "train", when: float | None = None, **content: Any
    ) -> None:
        if series not in self._writers:
            (self._folder.path / TENSORBOARD).mkdir(0o700, exist_ok=True)  # It shows examples.
            directory = str(self._folder.path / TENSORBOARD / series)
            self._writers[series] = EventFileWriter(directory, flush_secs=_SECONDS_BETWEEN_FLUSHES)
            self._stack.callback(self._writers[series].close)
        self._writers[series].add_event(Event(step=step, wall_time=when or time.time(), **content))
