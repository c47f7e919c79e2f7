"""Making the model, and telling the source about it."""

import ast
import inspect
import random
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from runner.backends.backend import Backend
from runner.config.settings import Settings
from runner.config.targets import instantiate, locate
from runner.core.source import ModelNeeds, Source, source_extras
from runner.core.spec import Field, Spec
from runner.factory.preprocessed import apply_preprocessing
from runner.factory.task import can_test, follows_keras, has_own_loss
from runner.factory.validation import (
    require_callable,
    require_model,
    require_whole_batches_in_order,
)
from runner.learners.learner import Learner
from runner.nn.keras_internals import overrides
from runner.nn.raw_inputs import raw_inputs
from runner.nn.rnn_state import state_rows, stateful_layers
from runner.usercode.user_code import is_ours


@contextmanager
def building(seed: int, precision: str) -> Iterator[None]:
    # Layer names and initial weights must not depend on what this process built before.
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    with in_precision(precision):
        yield


@contextmanager
def in_precision(precision: str) -> Iterator[None]:
    earlier = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(earlier)


def new_model(settings: Settings, spec: Spec) -> keras.Model:
    """Call while `building`."""
    model = require_model(instantiate("model", settings.model, spec=spec))
    require_callable(model, spec, settings.train.batch_size)
    return model


def make_model_and_source(
    settings: Settings, backend: Backend, source: Source, for_model: Callable[[ModelNeeds], Source]
) -> tuple[keras.Model, Source]:
    """The built model, and the source as that model needs it."""
    with building(settings.seed, settings.backend.precision):
        with backend.strategy.scope():
            spec = source_extras(source).first_spec or source.spec
            model = require_model(instantiate("model", settings.model, spec=spec))
        return model, fit_together(settings, backend, model, source, for_model)


def fit_together(
    settings: Settings,
    backend: Backend,
    model: keras.Model,
    source: Source,
    for_model: Callable[[ModelNeeds], Source],
) -> Source:
    """Return the source as the model needs it, and build the model for that."""
    with backend.strategy.scope():
        needs = _needs(settings, model, source_extras(source).first_spec or source.spec)
    with preserving_rng_state(), in_precision("float32"):
        source = for_model(needs)
    require_whole_batches_in_order(settings, backend, model, source)
    batch_size = source_extras(source).batch_size or settings.train.batch_size
    if not settings.script:  # There the model's own `fit` has done it.
        source = apply_preprocessing(source, model, batch_size)
    with backend.strategy.scope():
        require_callable(model, source.spec, batch_size)
    return source


def _needs(settings: Settings, model: keras.Model, spec: Spec) -> ModelNeeds:
    tensors = keras.tree.flatten(getattr(model, "inputs", None) or [])
    inputs = tuple(Field(tuple(tensor.shape[1:]), tensor.dtype) for tensor in tensors)
    rows = state_rows(model)
    needs = ModelNeeds(inputs=inputs, is_stateful=bool(stateful_layers(model)), state_rows=rows)
    if is_ours(settings.model.target):
        return needs
    if model.compiled or has_own_loss(model) or follows_keras(settings.task, model):
        is_scored = can_test(model) or not overrides(model, "train_step")
        is_alike = overrides(model, "test_step") or not overrides(model, "train_step")
        needs = replace(needs, has_own_step=overrides(model, "train_step"))
        return replace(needs, is_compiled=True, is_scored=is_scored, tests_as_it_trains=is_alike)
    return replace(needs, raw_inputs=raw_inputs(model, spec))


@contextmanager
def preserving_rng_state() -> Iterator[None]:
    """Layers that are built later start from the same weights, whatever is drawn in here."""
    python, numpy = random.getstate(), np.random.get_state()
    yield
    random.setstate(python)
    np.random.set_state(numpy)


def default_arguments(settings: Settings) -> dict[str, Any]:
    """The arguments of a user's model function that no setting gave, by their settings' names.

    Text counts only if the function's source spells it out. Other text may be a secret.
    """
    if is_ours(settings.model.target):
        return {}
    function = locate("model", settings.model.target)
    parameters, written = inspect.signature(function).parameters, _written_strings(function)
    defaults = {
        name: parameter.default
        for name, parameter in parameters.items()
        if name not in ("spec", *settings.model.arguments)
    }
    return {
        f"model.{name}": list(value) if isinstance(value, tuple) else value
        for name, value in defaults.items()
        if all(
            _is_plain(item, written)
            for item in (value if isinstance(value, list | tuple) else [value])
        )
    }


def _is_plain(value: object, written: set[str]) -> bool:
    is_written = type(value) is str and value in written
    return is_written or value is None or type(value) in (bool, int, float)


def _written_strings(function: Any) -> set[str]:
    defined = getattr(function, "func", function)  # That of a partial.
    defined = defined.__init__ if inspect.isclass(defined) else defined
    try:
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(defined))))
    except (OSError, TypeError, SyntaxError):  # It has no source of its own.
        return set()
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def float32_model(settings: Settings, spec: Spec) -> keras.Model:
    """A run's network as its learner rebuilt it, whatever precision it was trained in."""
    learner: Learner = instantiate("learner", settings.learner, steps=1)
    with building(settings.seed, "float32"):
        return learner.prepare(new_model(settings, spec), settings.pinned.plan or {})
