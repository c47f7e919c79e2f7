"""A `tf.data.Dataset` as a pipeline."""

import itertools
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from runner.core.batch import is_composite
from runner.core.composite import Form
from runner.core.source import Array, Batch
from runner.datasets.forms import flat, parts_of
from runner.datasets.pipelines import (
    EXAMPLES_AT_A_TIME,
    MOST_BATCHES,
    Pipeline,
    draw_seed,
)
from runner.datasets.reseeding import DatasetGraph, OpSeeds
from runner.errors import DataError
from runner.nn.tensorflow_internals import has_batch_step
from runner.utils.global_draws import GlobalDraws

_MOST_KEPT_BYTES = 32 << 20
_BATCHES_FOR_AN_ITERATOR = 400


class DatasetPipeline(Pipeline):
    def __init__(
        self, dataset: tf.data.Dataset, op_seeds: OpSeeds, batch_size: int, *, is_batched: bool
    ) -> None:
        self._dataset, leaves = dataset, tf.nest.flatten(dataset.element_spec)
        positions = tf.nest.pack_sequence_as(dataset.element_spec, range(len(leaves)))
        keys = {position: key for key, position in flat(parts_of(positions)).items()}
        self._specs = {
            keys[position]: spec
            for position, spec in enumerate(leaves)
            if spec.value_type is not type(None)
        }
        self.is_batched = is_batched or self._has_batches()
        batches = tf.nest.flatten((dataset if self.is_batched else dataset.batch(1)).element_spec)
        self._forms = {
            keys[position]: Form.of(spec)
            for position, spec in enumerate(batches)
            if isinstance(spec, tf.RaggedTensorSpec | tf.SparseTensorSpec)
        }
        count = self._count = int(dataset.cardinality())
        self.is_endless = count == tf.data.INFINITE_CARDINALITY
        if count >= 0:
            self.length = count if self.is_batched else -(-count // batch_size)
        self.has_full_batches = (
            all(spec.shape.rank and spec.shape[0] for spec in self._specs.values())
            if self.is_batched
            else self.is_endless or (count >= 0 and count % batch_size == 0)
        )
        self._graph: DatasetGraph | None = None
        self._kept: list[Batch] = []
        """The batches of a pass, if they are few and are the same in each."""
        self._paused: dict[tuple[int, int, int], Iterator[Batch]] = {}
        """At most one iterator, by the seed, number and rows of the pass that it gives next."""
        self._runs_python = self._has_unfilled_cache = False
        self._analyse(op_seeds, is_length_known=count >= 0)
        # Our global seed would have `tf.random` repeat its draws, except within one iterator.
        self.never_restarts = self._graph is None and op_seeds.are_all_ours

    def _has_batches(self) -> bool:
        shapes = [spec.shape for spec in self._specs.values()]
        ragged_ranks = [getattr(spec, "ragged_rank", None) for spec in self._specs.values()]
        if 0 in ragged_ranks or any(shape.rank == 0 for shape in shapes):
            return False
        # A fixed first size could be a batch's or an example's. The pipeline's steps tell which.
        is_open = all(shape.rank and shape[0] is None for shape in shapes)
        return is_open or has_batch_step(self._dataset)

    def _analyse(self, op_seeds: OpSeeds, *, is_length_known: bool) -> None:
        try:
            graph = DatasetGraph(self._dataset, op_seeds)
        except (tf.errors.OpError, ValueError) as error:
            reason = getattr(error, "message", str(error))[:200]
            self.inexact = [f"the dataset's passes cannot be repeated, since {reason}"]
            self.is_random, self.checksum = True, ""
            return
        self.is_random, self.checksum = graph.is_random, str(graph.checksum)
        self.is_endless |= graph.is_endless and not is_length_known
        self.is_fixed = not (graph.is_random or graph.shuffles or graph.runs_python)
        self.repeats = graph.repeats
        only_shuffles = graph.shuffles and not (graph.runs_python or graph.selects)
        self.drops_a_remainder = only_shuffles and self.is_batched and self.has_full_batches
        self.has_repeatable_order = not graph.reads_files
        # Files that are listed in another order get other draws, and leave another remainder.
        depends_on_order = graph.is_random or graph.runs_python or self.has_full_batches
        self.has_repeatable_examples = not (graph.reads_files and depends_on_order)
        if graph.reads_variables:
            self.inexact = ["the dataset reads variables, whose values are in no checkpoint"]
            self.is_random, self.is_fixed, self.may_read_ahead = True, False, False
        elif graph.has_hidden_seeds:
            self.inexact = ["Dataset.random or sample_from_datasets has no seed"]
        else:
            self._graph, self._runs_python = graph, graph.runs_python
            self._has_unfilled_cache = graph.has_cache and not self.is_endless
            self.is_self_contained = not (graph.runs_python or graph.reads_outside)

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        if self._graph is None:
            return self._original(rows, is_repeated=self.never_restarts)
        can_share = self._graph.can_be_repeated and self.is_self_contained and not self.is_fixed
        length = self._count if self.is_batched else -(-self._count // rows)
        if can_share and self._count > 0 and length < _BATCHES_FOR_AN_ITERATOR:
            return self._short_pass(seed, number, rows, length)
        return self._passes(seed, number, rows)

    def _short_pass(self, seed: int, number: int, rows: int, length: int) -> Iterator[Batch]:
        """Making an iterator takes as long as many small steps, so short passes share one."""
        passes = _BATCHES_FOR_AN_ITERATOR // length
        done = number % passes
        batches = self._paused.pop((seed, number, rows), None) or itertools.islice(
            self._passes(seed, number - done, rows, passes), done * length, None
        )
        for count, batch in enumerate(itertools.islice(batches, length), 1):
            if count == length and done + 1 < passes:
                self._paused = {(seed, number + 1, rows): batches}
            yield batch

    def _passes(self, seed: int, number: int, rows: int, count: int = 1) -> Iterator[Batch]:
        assert self._graph
        if self._kept:
            return map(_copy, self._kept)
        if self._has_unfilled_cache:  # Only a pass that reaches its end fills it.
            self._has_unfilled_cache = False
            deque(itertools.islice(self._passes(0, 0, rows), MOST_BATCHES), maxlen=0)
        seed = draw_seed(seed, "pass", number)
        specs, size = list(self._specs.values()), None if self.is_batched else rows
        batches = self._read(self._graph.elements(seed, specs, size, count))
        if self.is_fixed and self.is_self_contained and self.is_batched and not self.is_endless:
            return self._keep(batches)
        return GlobalDraws(seed).over(batches) if self._runs_python else batches

    def _keep(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        kept, size = [], 0
        for batch in batches:
            kept.append(batch)
            if (size := size + sum(map(_count_bytes, batch.values()))) > _MOST_KEPT_BYTES:
                kept.clear()
            elif len(kept) == self.length:  # A reader that knows the length asks for no more.
                self._kept = kept
            yield _copy(batch) if kept else batch
        self._kept = kept

    def held_out(self, number: int, rows: int) -> Iterator[Batch]:
        return self._passes(0, number, rows) if self._graph else self._original(rows)

    def once(self) -> Iterator[Batch]:
        return self._original(EXAMPLES_AT_A_TIME)

    def _original(self, rows: int, *, is_repeated: bool = False) -> Iterator[Batch]:
        dataset = self._dataset if self.is_batched else self._dataset.batch(rows)
        if is_repeated:
            options = tf.data.Options()
            options.experimental_optimization.inject_prefetch = False  # It would cross passes.
            dataset = dataset.repeat().with_options(options)
        leaves = (tf.nest.flatten(element) for element in dataset)
        return self._read([leaf for leaf in each if leaf is not None] for each in leaves)

    def _read(self, elements: Iterator[Sequence[tf.Tensor]]) -> Iterator[Batch]:
        try:
            for element in elements:
                yield dict(itertools.starmap(self._entry, zip(self._specs, element, strict=True)))
        except tf.errors.OpError as error:
            if "Cannot batch" in error.message or "to the batch" in error.message:
                raise DataError(
                    "The dataset's examples differ in shape. Batch them with padded_batch."
                ) from error
            raise DataError(f"The dataset cannot be read: {error.message[:500]}") from error

    def _entry(self, key: str, leaf: Any) -> tuple[str, Array]:
        if form := self._forms.get(key):
            return f"{key}/{form.name}", form.pack(leaf)
        return key, leaf.numpy()

    def may_vary(self, key: str, axis: int) -> bool:
        if is_composite(key):
            return False
        shape = self._specs[key].shape[int(self.is_batched) :]
        # A decoded image's channels are often left undeclared, and layers need their number.
        is_channels = shape.rank is not None and axis == shape.rank - 1 > 0
        return shape.rank is not None and shape[axis] is None and not is_channels


def _copy(batch: Batch) -> Batch:
    """A user's augmentation may change its arrays in place."""
    return {key: array.copy() for key, array in batch.items()}


def _count_bytes(array: Array) -> int:
    return array.nbytes + (sum(map(sys.getsizeof, array.flat)) if array.dtype == object else 0)
