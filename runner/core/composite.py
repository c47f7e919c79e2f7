"""Ragged and sparse tensors as arrays with a row of bytes for each example.

In that form they are split, shuffled and fed as any other array. The last name in the array's key,
such as `<ragged 1 int32 ?x3>`, tells how to make the tensor again.
"""

import math
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import tensorflow as tf

Composite: TypeAlias = tf.RaggedTensor | tf.SparseTensor

# The same for every batch, so that an example's bytes do not depend on the other examples.
_RAGGED_WIDTH = 1 << 31


class Form(NamedTuple):
    ragged_rank: int
    """0 for a sparse tensor."""
    dtype: str
    shape: tuple[int | None, ...]
    """Of one example."""

    @classmethod
    def of(cls, batch: Any) -> Self:
        """Of a batch or its spec. As under `fit`, real numbers become float32."""
        dtype = "float32" if batch.dtype.is_floating else batch.dtype.name
        return cls(getattr(batch, "ragged_rank", 0), dtype, tuple(batch.shape[1:]))

    @classmethod
    def in_key(cls, key: str) -> Self:
        *kind, dtype, sizes = key.rpartition("<")[2].removesuffix(">").split(" ")
        shape = tuple(None if size == "?" else int(size) for size in sizes.split("x"))
        return cls(int(kind[1]) if kind[0] == "ragged" else 0, dtype, shape)

    @property
    def name(self) -> str:
        kind = f"ragged {self.ragged_rank}" if self.ragged_rank else "sparse"
        sizes = "x".join("?" if size is None else str(size) for size in self.shape)
        return f"<{kind} {self.dtype} {sizes}>"

    def pack(self, batch: Composite) -> Any:
        batch = tf.cast(batch, self.dtype)
        if not self.ragged_rank:
            return tf.io.serialize_many_sparse(tf.sparse.reorder(batch)).numpy()
        batch, columns = batch.with_row_splits_dtype(tf.int64), []
        lengths = [batch.row_lengths(axis) for axis in range(2, self.ragged_rank + 1)]
        for part in (*lengths, batch):
            rows = part.merge_dims(1, -1).to_sparse()
            rows = tf.SparseTensor(rows.indices, rows.values, [batch.nrows(), _RAGGED_WIDTH])
            columns.append(tf.io.serialize_many_sparse(rows).numpy())
        return np.concatenate(columns, 1)

    def unpack(self, packed: Any) -> Any:
        """The tensor for a tensor of bytes, or its spec for a spec."""
        shape = (packed.shape[0], *self.shape)
        if isinstance(packed, tf.TensorSpec):
            if self.ragged_rank:
                return tf.RaggedTensorSpec(shape, self.dtype, self.ragged_rank)
            return tf.SparseTensorSpec(shape, self.dtype)
        if not self.ragged_rank:
            sparse = tf.io.deserialize_many_sparse(packed, self.dtype, len(shape))
            sparse.set_shape(shape)
            return sparse
        *columns, last = tf.split(packed, self.ragged_rank, 1)
        parts = [tf.io.deserialize_many_sparse(column, tf.int64, 2) for column in columns]
        parts.append(tf.io.deserialize_many_sparse(last, self.dtype, 2))
        inner = self.shape[self.ragged_rank :]
        values = tf.reshape(parts[-1].values, [-1, *inner])
        for part, size in zip(parts[-2::-1], self.shape[: self.ragged_rank][::-1], strict=False):
            values = _in_rows(values, part.values, size)
        items = parts[0].indices[:: 1 if columns else math.prod(size or 1 for size in inner), 0]
        examples = tf.shape(packed, tf.int64)[0]
        lengths = tf.math.unsorted_segment_sum(tf.ones_like(items), items, examples)
        return _in_rows(values, tf.ensure_shape(lengths, shape[:1]), self.shape[0])

    def convert(self, examples: Any) -> Composite:
        """From a tensor, a SciPy matrix, an array or lists."""
        if hasattr(examples, "tocoo"):
            examples = from_scipy(examples)
        if not isinstance(examples, Composite):
            lists = [each.tolist() if hasattr(each, "tolist") else each for each in examples]
            if self.ragged_rank:
                inner = self.shape[self.ragged_rank :]
                examples = tf.ragged.constant(lists, self.dtype, self.ragged_rank, inner)
            else:
                examples = tf.sparse.from_dense(tf.constant(lists, self.dtype))
        found = self.of(examples)
        if found.ragged_rank != self.ragged_rank or not examples.shape[1:].is_compatible_with(
            self.shape
        ):
            raise ValueError(f"these are {found.name}")
        return examples


def _in_rows(values: Any, lengths: tf.Tensor, size: int | None) -> tf.RaggedTensor:
    if size is None:
        return tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
    return tf.RaggedTensor.from_uniform_row_length(values, size, validate=False)


def from_scipy(matrix: Any) -> tf.SparseTensor:
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    return tf.SparseTensor(np.stack([entries.row, entries.col], 1), entries.data, entries.shape)
