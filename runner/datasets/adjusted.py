"""`data.scale` and `data.augment`, laid over any source."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.config.settings import Switch
from runner.core.batch import nest, select
from runner.core.source import (
    Array,
    Batch,
    Context,
    ModelNeeds,
    Source,
    Split,
    Stream,
    source_extras,
)
from runner.datasets.forms import PARTS, arrays_of, describe
from runner.datasets.input_plan import WHITE
from runner.errors import ConfigError
from runner.utils.digests import digest_of
from runner.utils.randomness import generator

_DRAWS = ("rng", "seed")


class _Adjusted:
    """Whatever a subclass does not define is the source's own."""

    def __init__(self, source: Source) -> None:
        self._source, self._extras = source, source_extras(source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)


@dataclass(frozen=True)
class _Changed:
    stream: Stream
    change: Callable[[Batch, int], Batch]

    def take(self, count: int) -> Batch:
        return self.change(self.stream.take(count), count)


class Pixels(_Adjusted):
    """One of trialrun's sources of images, which gives pixels from 0 to 1 unless told otherwise."""

    def __init__(self, source: Source, scale: Switch, context: Context, *, is_raw: bool) -> None:
        super().__init__(source)
        self._scale, self._context, self._is_raw = scale, context, is_raw
        encoding = self._extras.encoding
        extent = "from 0 to 255, not scaled" if is_raw else "scaled to run from 0 to 1"
        self.notes = [*self._extras.notes, f"inputs: pixels {extent}"]
        if is_raw:
            self.encoding = (encoding or {"kind": "images"}) | {"scale": 1}
            self.pins = (self._extras.pins or {}) | {"is_raw": True}
            if augment := self._extras.augment:
                self.augment = lambda batch, seed: _times(augment(_times(batch, 1 / WHITE), seed))

    @classmethod
    def of(cls, source: Source, scale: Switch, context: Context) -> Any:
        is_raw = scale is False or context.pinned.get("is_raw", False)
        if context.spec:
            is_raw = context.encoding.get("scale") == 1
        return cls(source, scale, context, is_raw=is_raw)

    def for_model(self, needs: ModelNeeds) -> Any:
        # Without an encoding, the pixels never were from 0 to 255.
        if self._scale != "auto" or not self._extras.encoding:
            return self
        is_raw = needs.is_compiled or bool(needs.raw_inputs)
        return Pixels(self._source, self._scale, self._context, is_raw=is_raw)

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        stream = self._source.stream(step=step, batch_size=batch_size, seed=seed)
        return _Changed(stream, lambda batches, _: _times(batches)) if self._is_raw else stream

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        batches = self._source.batches(split, batch_size)
        return map(_times, batches) if self._is_raw else batches


def _times(batch: Mapping[str, Any], factor: float = WHITE) -> dict[str, Any]:
    return {**batch, "inputs": batch["inputs"] * np.float32(factor)}


@dataclass(frozen=True)
class UserAugment:
    """A user's function of `inputs`, and perhaps of `targets` and `weights`, for each batch."""

    name: str
    function: Callable[..., Any]
    arguments: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not 1 <= len(self.parts) <= len(PARTS):
            raise ConfigError(
                f"data.augment._target_={self.name} must take (inputs, rng), (inputs, targets, "
                "rng) or (inputs, targets, weights, rng). Give its other parameters as "
                "data.augment.NAME=VALUE."
            )

    @property
    def parts(self) -> list[str]:
        """The parameters that receive the parts of a batch, in their order."""
        return [
            name
            for name, parameter in inspect.signature(self.function).parameters.items()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            and (parameter.default is parameter.empty or name in PARTS)
            and name not in (*_DRAWS, *self.arguments)
        ]


class Augmented(_Adjusted):
    def __init__(self, source: Source, augment: UserAugment, context: Context) -> None:
        super().__init__(source)
        self._augment, self._context = augment, context
        self._parts = PARTS[: len(augment.parts)]
        parameters = inspect.signature(augment.function).parameters
        self._draws = [name for name in _DRAWS if name in parameters.keys() - augment.arguments]
        spec = source.spec
        has_classes = spec.target == "class" and not spec.target_shape and "targets" in self._parts
        self._one_hot = np.arange(spec.outputs) if has_classes else None
        rows = ", with its classes as one-hot rows" if has_classes else ""
        self.notes = [*self._extras.notes, f"{augment.name} changes each training batch{rows}"]

    def for_model(self, needs: ModelNeeds) -> Any:
        source = Augmented(self._extras.for_model(needs), self._augment, self._context)
        source._try_out()
        return source

    def _try_out(self) -> None:
        rows = self._extras.batch_size or self._context.batch_size
        taken = self._source.stream(step=0, batch_size=rows, seed=0).take(1)
        batch = {key: values[0] for key, values in taken.items()}
        first, second = (self._changed(batch, 0, 0) for _ in range(2))
        if digest_of(*first.values()) != digest_of(*second.values()):
            reason = f"{self._augment.name} draws random numbers from neither its rng nor its seed"
            self.inexact = [*self._extras.inexact, reason]

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        join: Any = list if self._extras.has_varying_shapes else np.stack

        def change(taken: Batch, count: int) -> Batch:
            nonlocal step
            batches = [
                self._changed({key: values[at] for key, values in taken.items()}, seed, step + at)
                for at in range(count)
            ]
            step += count
            return {key: join([batch[key] for batch in batches]) for key in batches[0]}

        return _Changed(self._source.stream(step=step, batch_size=batch_size, seed=seed), change)

    def _changed(self, batch: Batch, seed: int, step: int) -> Batch:
        # Copies, since the function may change its arguments in place.
        given = {key: batch[key].copy() for part in self._parts for key in select(batch, part)}
        if self._one_hot is not None and given["targets"].ndim == 1:
            given["targets"] = (given["targets"][:, None] == self._one_hot).astype(np.float32)
        rng = generator(seed, "augment", step)
        draws = {
            name: rng if name == "rng" else rng.integers(2**31, size=2) for name in self._draws
        }
        result = self._augment.function(
            *(nest(given, part) for part in self._parts), **draws, **self._augment.arguments
        )
        changed = arrays_of(
            result if len(self._parts) > 1 and isinstance(result, tuple) else (result,)
        )
        if changed.keys() != given.keys():
            raise ConfigError(
                f"{self._augment.name} was given {', '.join(map(describe, given))}, and returned "
                f"{', '.join(map(describe, changed))}. It must return the same parts, as a tuple."
            )
        return batch | {key: self._like(key, changed[key], given[key]) for key in given}

    def _like(self, key: str, changed: Array, given: Array) -> Array:
        """The graph is traced for one shape and one dtype, and validation uses the same."""
        if changed.shape != given.shape:
            raise ConfigError(
                f"{self._augment.name} changed the shape of the {describe(key)} from {given.shape} "
                f"to {changed.shape}. Validation data is not augmented, so keep the shape."
            )
        cast = changed.astype(given.dtype, copy=False)
        if given.dtype.kind != "f" and changed.dtype != given.dtype and (cast != changed).any():
            raise ConfigError(
                f"{self._augment.name} gave {describe(key)} that do not fit their dtype, "
                f"{given.dtype}. Give the data as floats, and classes to be mixed as one-hot rows."
            )
        return cast
