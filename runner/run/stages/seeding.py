"""Seeding every generator that a script draws from.

What the script seeds itself keeps its draws, since those may be its data or its split. Only what
makes a model's weights then moves with `seed`. TensorFlow is given no global seed, which would
change what `shuffle(seed=1)` means, and have `tf.random` in a `map` repeat itself in each epoch.
"""

import inspect
import itertools
import os
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from numbers import Integral
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import tensorflow as tf

from runner.datasets.reseeding import DatasetGraph, OpSeeds
from runner.nn import seed_internals
from runner.nn.tensorflow_internals import disable_op_determinism
from runner.usercode.framework_internals import (
    IMPORT_SEED,
    keeping_keras_state,
    keeping_tensorflow_state,
)
from runner.usercode.user_code import seeded_imports

_KEPT_UNPREDICTABLE = {*sys.stdlib_module_names, "runner"} - {"__main__"}
_GRAPH = "trialrun_graph"
_FRAMES_TO_AN_OP = 10


class Seeds:
    """The generators of one run of a script."""

    def __init__(self, seed: int) -> None:
        self._seed, self._process = seed, os.getpid()
        self.op_seeds = OpSeeds()
        self.own: int | None = None
        """The last seed that the script set."""
        self._part = 0
        """Counts on at each start and end of a stage, so it is odd inside one."""
        self._counts = defaultdict[str, Iterator[int]](itertools.count)
        self._kernels: dict[object, int] = {}
        self._moves_ops = self._has_unseeded_steps = False

    @property
    def note(self) -> str:
        """How the script's own seed and `seed` combine. Empty if it has set none."""
        if self.own is None:
            return ""
        if not self._seed:
            return f"the script's own, {self.own}"
        moved = "tf.random's values, " if self._moves_ops else ""
        return (
            f"seed={self._seed} changes {moved}the initial weights, dropout and the order of "
            f"batches. The script's own, {self.own}, still draws all else, such as its split"
        )

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            for context in (
                _keeping_generators(),
                seed_internals.choosing_op_seeds(self._choose_op_seeds),
                seed_internals.watching_global_seed(self._note_global_seed),
                seed_internals.watching_kernel_restarts(self._kernels.clear),
                seed_internals.shifting_layer_seeds(self._seed),
                *self._make_patches(),
            ):
                stack.enter_context(context)
            random.seed(self._seed)
            np.random.seed(self._seed)
            self.own = None
            yield

    @contextmanager
    def in_stage(self) -> Iterator[None]:
        """A resume skips a finished `fit`, so the script's later draws must not depend on one."""
        self._start_part()
        try:
            with _keeping_generators():
                if self._part > 1:  # Or its callbacks would repeat the draws of the stage before.
                    random.seed(self._draw("stage"))
                    np.random.seed(self._draw("stage"))
                yield
        finally:
            self._start_part()

    @property
    def _is_in_stage(self) -> bool:
        return self._part % 2 == 1

    def _start_part(self) -> None:
        self._part += 1
        self._counts.clear()
        self._kernels.clear()

    def _draw(self, stream: str, bits: int = 31) -> int:
        position = self._seed, self._part, stream, next(self._counts[stream])
        return random.Random(repr(position)).getrandbits(bits)

    def _draw_for_caller(self, bits: int = 32) -> int:
        """The seed of a generator that is made without one.

        Each module has its own stream, so it does not matter which libraries were imported before.
        """
        modules = map(_module_of, _callers())
        module = next(name for name in modules if name not in (__name__, "random"))
        # `tempfile` must not repeat its names, nor each forked worker the same draws.
        if module.partition(".")[0] in _KEPT_UNPREDICTABLE or os.getpid() != self._process:
            return random.SystemRandom().getrandbits(bits)
        # While a stage reads its data, `random` follows the batch, also after a resume.
        return random.getrandbits(bits) if self._is_in_stage else self._draw(module, bits)

    def _note(self, seed: Any) -> None:
        if isinstance(seed, Integral) and not self._is_in_stage:
            self.own = abs(int(seed))

    def _note_global_seed(self, seed: Any, is_by_keras: bool) -> None:
        self._note(seed)
        if not self._is_in_stage:  # Without Keras, `tf.random` is what draws the weights.
            self._moves_ops = seed is not None and not is_by_keras

    def _choose_op_seeds(self, stock: Callable[..., Any], op_seed: Any, is_in_step: bool) -> Any:
        if op_seed is not None:
            return stock(op_seed)
        if not seed_internals.has_global_seed():
            self._has_unseeded_steps |= is_in_step
            stock(0)  # A worker counts these calls, to know which kernels it may keep.
            # A step's ops get their seeds for each pass, from `_iterate` or from a stage.
            return (None, None) if is_in_step else (IMPORT_SEED, self._draw_op_seed())
        first, second = stock(None)
        if self._seed and self._moves_ops and not _is_shuffling():
            return first, second + (self._seed << 31)
        return first, second

    def _draw_op_seed(self) -> int:
        """Each new seed costs an eager op a kernel of 35 kB, so a line of code keeps its first."""
        frames = list(itertools.islice(_callers(), _FRAMES_TO_AN_OP))
        if not (tf.executing_eagerly() and seed_internals.RANDOM_OPS in map(_module_of, frames)):
            return self._draw("ops")
        line = tuple((frame.f_code, frame.f_lineno) for frame in frames)
        if line not in self._kernels:
            self._kernels[line] = self._draw("ops")
        return self._kernels[line]

    def _iterate(self, stock: Callable[..., Any], dataset: tf.data.Dataset) -> Any:
        is_candidate = self._has_unseeded_steps and tf.executing_eagerly()
        if not (is_candidate and seed_internals.has_unseeded_step(dataset)):
            return stock(dataset)
        with suppress(tf.errors.OpError, ValueError):
            if _GRAPH not in vars(dataset):
                vars(dataset)[_GRAPH] = None
                vars(dataset)[_GRAPH] = DatasetGraph(dataset, self.op_seeds)
        if (graph := vars(dataset)[_GRAPH]) and not graph.reads_variables:
            return graph.iterator(self._draw("passes"))
        with keeping_tensorflow_state():  # It draws as under Python, which determinism forbids.
            disable_op_determinism()
            return stock(dataset)

    def _make_patches(self) -> list[Any]:
        seed_random, seed_numpy = random.seed, np.random.seed
        seed_instance, iterate = random.Random.seed, tf.data.Dataset.__iter__

        def given_or_drawn(seed: Any) -> Any:
            self._note(seed)
            return self._draw_for_caller() if seed is None else seed

        def seed_any_instance(instance: random.Random, a: Any = None, version: int = 2) -> None:
            seed_instance(instance, self._draw_for_caller(128) if a is None else a, version)

        def make_generator(kind: Any, alg: Any = None) -> Any:
            return kind.from_seed(self._draw("generators", 63), alg)

        return [
            # The script's modules share its generators, and may be what seeds them.
            patch.object(seeded_imports, "is_importing", new=True),
            patch("random.seed", lambda a=None, version=2: seed_random(given_or_drawn(a), version)),
            patch("numpy.random.seed", lambda seed=None: seed_numpy(given_or_drawn(seed))),
            patch("random.Random.seed", seed_any_instance),
            seed_internals.choosing_numpy_entropy(self._draw_for_caller),
            patch.object(tf.data.Dataset, "__iter__", lambda data: self._iterate(iterate, data)),
            patch.object(
                tf.random.Generator, "from_non_deterministic_state", classmethod(make_generator)
            ),
        ]


def _is_shuffling() -> bool:
    """Whether the op that asks for seeds is a shuffle, which may be how the script splits."""
    frames = itertools.islice(_callers(), _FRAMES_TO_AN_OP)
    return any(frame.f_code.co_name in ("shuffle", "random_shuffle") for frame in frames)


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@contextmanager
def _keeping_generators() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        with keeping_keras_state(), keeping_tensorflow_state():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
