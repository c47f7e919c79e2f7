import hashlib
import itertools
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Unpack

import numpy as np
import tensorflow as tf
from pydantic import BaseModel, ConfigDict

from runner.core.constraints import Count, Name, Names, Paths
from runner.core.source import Array, Batch, Context
from runner.datasets.cache import Facts, cached, stamps
from runner.datasets.paths import data_files
from runner.datasets.records import RecordSource, membership_of
from runner.datasets.related import Inputs
from runner.datasets.splits import Splitting, read_parts, split_examples
from runner.datasets.targets import Targets
from runner.datasets.tfrecords import read_records, shards_of
from runner.errors import ConfigError, DataError
from runner.serving.examples import scale_array
from runner.utils.digests import digest_of
from runner.workloads.images import image_files, images
from runner.workloads.images.decoded import (
    PixelRange,
    choose_ranges,
    image_encoding,
    range_notes,
    range_warnings,
)
from runner.workloads.images.images import Ranges
from runner.workloads.images.pixel_ranges import Extent, extent_of

_RECORDS_AT_A_TIME = 256


class Feature(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    type: Literal["float", "int", "text", "image", "raw"]
    shape: list[Count] = []
    dtype: Literal["uint8", "int32", "int64", "float32", "float64"] = "uint8"
    """The type of the numbers in `raw` bytes."""

    @property
    def parser(self) -> tf.io.FixedLenFeature:
        if numeric := {"float": tf.float32, "int": tf.int64}.get(self.type):
            return tf.io.FixedLenFeature(self.shape, numeric)
        return tf.io.FixedLenFeature([], tf.string)

    def decode(self, parsed: Array, ranges: Ranges) -> Array:
        if self.type == "image":
            pixels = np.stack([images.load(content, self.shape, ranges) for content in parsed])
            return 255 * images.as_inputs(pixels) if ranges else pixels
        if self.type == "raw":
            size = math.prod(self.shape) * np.dtype(self.dtype).itemsize
            if odd := set(map(len, parsed)) - {size}:
                raise DataError(f"It has {odd.pop()} bytes, and its shape and dtype need {size}.")
            return np.frombuffer(b"".join(parsed), self.dtype).reshape(-1, *self.shape)
        return parsed.astype(bytes) if self.type == "text" else parsed


def tfrecord(
    context: Context,
    *,
    path: Paths,
    features: dict[str, Feature],
    inputs: Names,
    target: Name,
    weight: Name | None,
    group: Name | None,
    time: Name | None,
    classes: Names,
    shuffle_buffer: Count,
    val_path: Paths | None,
    test_path: Paths | None,
    pixel_range: PixelRange | None = None,
    **splitting: Unpack[Splitting],
) -> RecordSource:
    """`tf.train.Example` records, streamed. Only their targets are held in memory."""
    parts = context.parts(read_parts(data_files, path, val_path, test_path))
    files = [file for part in parts.values() for file in part]
    roles = {"target": target, "weight": weight, "group": group, "time": time}
    small = {role: name for role, name in roles.items() if name}
    inputs = inputs or [name for name in features if name not in small.values()]
    _require_described(features, inputs, list(small.values()), files[0])
    used = {name: features[name] for name in (*inputs, *small.values())}

    folder, facts = cached(
        "tfrecords",
        [stamps(files), used, small, "checksums"],
        lambda folder: _scan(files, used, small, folder),
    )
    kept = {role: np.load(folder / f"{role}.npy") for role in small}
    targets = Targets.of(kept["target"], context.wanted, names=classes, known=context.spec)
    counts = iter(facts["counts"])
    sizes = {split: sum(itertools.islice(counts, len(part))) for split, part in parts.items()}
    splits = split_examples(
        context,
        sizes,
        splitting,
        lambda: Inputs(codes=[np.load(folder / "checksums.npy")], are_detailed=True),
        targets,
        groups=kept.get("group"),
        times=kept.get("time"),
    )
    rows = splits.rows
    extents = [(record, Extent(*extent)) for record, extent in facts["extents"]]
    membership, train = membership_of(rows), set(rows["train"].tolist() if extents else ())
    ranges = choose_ranges(
        context, pixel_range, (extent for record, extent in extents if record in train)
    )
    first, wanted = features[inputs[0]], {name: features[name] for name in inputs}
    is_pixels = len(inputs) == 1 and (
        first.type == "image" or (first.type, first.dtype, len(first.shape)) == ("raw", "uint8", 3)
    )
    scaling = {"kind": "arrays", "dtype": "float32", "mean": 0, "scale": 255 if is_pixels else 1}
    width = sum(math.prod(feature.shape) for feature in wanted.values())
    shape = first.shape if len(inputs) == 1 and first.shape else [width]
    weights = {"weights": kept["weight"].astype(np.float32).ravel()} if weight else {}
    if weight and (weights["weights"] < 0).any():
        raise DataError(f"data.weight={weight} has values below 0. A weight is 0 or more.")
    beside = {"targets": targets.values} | weights

    def decode(records: Sequence[bytes], index: Array) -> Batch:
        parsed = _decode(_parse(records, wanted), wanted, ranges).values()
        joined = np.hstack([values.reshape(len(records), -1) for values in parsed])
        values = scale_array(joined.reshape(-1, *shape), scaling)
        return {"inputs": values} | {name: column[index] for name, column in beside.items()}

    source = RecordSource(
        targets.spec(shape, rows["train"]),
        digest_of(np.array(facts["digest"]), np.array(facts["counts"]), membership),
        shards_of(files, facts["counts"]),
        membership,
        decode,
        shuffle_buffer,
    )
    source.encoding = image_encoding(ranges) if is_pixels and shape[-1] in (1, 3) else scaling
    source.notes = [
        f"target: {target}, {targets}",
        f"inputs: {', '.join(inputs)}",
        *range_notes(ranges),
    ]
    named = {f"record {record}": extent for record, extent in extents}
    source.warnings = range_warnings(named, ranges)
    splits.report_in(source)
    return source


def _require_described(
    features: dict[str, Feature], inputs: list[str], others: list[str], file: Path
) -> None:
    unknown = [name for name in (*inputs, *others) if name not in features]
    if unknown or not inputs:
        raise ConfigError(
            f"data.features must describe {', '.join(unknown) or 'the inputs'}, as in "
            "'data.features.image={type:image,shape:[28,28,1]}'. The first record of "
            f"{file.name} has: {_contents(file)}."
        )
    for name, feature in features.items():
        if feature.type == "image" and name in others:
            raise ConfigError(f"data.features.{name} is an image, which can only be an input.")
        if feature.type == "image" and feature.shape[2:] not in ([1], [3]):
            raise ConfigError(f"data.features.{name}.shape must be [HEIGHT,WIDTH,1 or 3].")
        if feature.type == "text" and name in inputs:
            raise ConfigError(
                f"data.features.{name} is text, which can only be a target or a group."
            )


def _contents(file: Path) -> str:
    example = tf.train.Example.FromString(next(read_records(file), b""))
    kinds = {
        name: (feature, feature.WhichOneof("kind"))
        for name, feature in example.features.feature.items()
    }
    return ", ".join(
        f"{name} ({kind} of {len(getattr(feature, kind).value)})"
        for name, (feature, kind) in sorted(kinds.items())
        if kind
    )


def _parse(records: Sequence[bytes], features: dict[str, Feature]) -> dict[str, Array]:
    parsers = {name: feature.parser for name, feature in features.items()}
    parsed = tf.io.parse_example(list(records), parsers)
    return {name: parsed[name].numpy() for name in features}


def _decode(
    parsed: dict[str, Array], features: dict[str, Feature], ranges: Ranges
) -> dict[str, Array]:
    return {name: features[name].decode(values, ranges) for name, values in parsed.items()}


def _scan(
    files: list[Path], features: dict[str, Feature], small: dict[str, str], into: Path
) -> Facts:
    """Check every record, and keep the features that the split needs."""
    digest, counts, extents = hashlib.sha256(), list[int](), []
    kept: dict[str, list[Array]] = {role: [] for role in (*small, "checksums")}
    for file in files:
        records, count = read_records(file), 0
        while chunk := list(itertools.islice(records, _RECORDS_AT_A_TIME)):
            parsed, found = _parse_and_check(chunk, features, file, count)
            extents += [(sum(counts) + record, extent) for record, extent in found]
            for role, name in small.items():
                kept[role].append(parsed[name].copy())
            kept["checksums"].append(np.array(list(map(zlib.crc32, chunk))))
            digest.update(b"".join(chunk))
            count += len(chunk)
        counts.append(count)
    if not sum(counts):
        raise DataError(f"There are no records in {', '.join(map(str, files[:5]))}.")
    for role, chunks in kept.items():
        np.save(into / f"{role}.npy", np.concatenate(chunks))
    return {"counts": counts, "digest": digest.hexdigest(), "extents": extents}


def _parse_and_check(
    records: list[bytes], features: dict[str, Feature], file: Path, first: int
) -> tuple[dict[str, Array], list[tuple[int, Extent]]]:
    """The features but for images, and the extent of each image of more than 8 bits."""
    try:
        parsed = _parse(records, features)
        extents = [
            (record, extent)
            for name, feature in features.items()
            if feature.type == "image"
            for record, content in enumerate(parsed.pop(name), first)
            if (extent := extent_of(image_files.read_full_depth(content)))
        ]
        parsed = _decode(parsed, features, {})
        for name, values in parsed.items():
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                raise DataError(f"{name} holds NaN or infinity.")
    except (tf.errors.InvalidArgumentError, DataError) as error:
        if len(records) > 1:
            for offset, record in enumerate(records):
                _parse_and_check([record], features, file, first + offset)
        cause = str(getattr(error, "message", error)).rpartition("}} ")[2].partition(" [Op:")[0]
        raise DataError(f"{file}, record {first}: {cause} Check data.features.") from error
    return parsed, extents
