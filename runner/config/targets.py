"""Calling what a `_target_` names, once its arguments are known to fit its signature."""

import inspect
import pkgutil
import re
import sys
import traceback
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from runner.config.problems import describe
from runner.config.settings import Target
from runner.errors import ConfigError, TrialrunError, did_you_mean, raise_all
from runner.usercode import from_python, user_files
from runner.usercode.user_code import is_stock, is_user_file

_COLOUR = re.compile(r"\x1b\[\d+m")


def instantiate(key: str, node: Target, **offered: Any) -> Any:
    """Call the target of the settings at `key`. Of `offered`, it gets only what it asks for."""
    function = locate(key, node.target)
    parameters = _parameters(function)
    given = {
        name: _instantiate_nested(f"{key}.{name}", value) for name, value in node.arguments.items()
    }
    taken = {name: value for name, value in offered.items() if name in parameters}
    problems = list(_find_mismatches(key, node.target, parameters, given | taken))
    for name, adapter in _adapters(function).items():
        if name in given:
            try:
                given[name] = adapter.validate_python(given[name])
            except ValidationError as error:
                problems += describe(error, given[name], f"{key}.{name}")
    raise_all(problems)
    # Data is never frozen with the code: a resume compares it, and a rerun reads it anew.
    with (
        as_config_error(f"{key} ({node.target}) cannot be built"),
        _kept_files(node.target, only_missing=key == "data"),
    ):
        return function(**given | taken)


def _kept_files(target: str, *, only_missing: bool = False) -> AbstractContextManager[None]:
    return nullcontext() if is_stock(target) else user_files.in_view(only_missing=only_missing)


@contextmanager
def as_config_error(what: str) -> Iterator[None]:
    """Report a library's refusal of a value as a bad setting, with the user's line if any."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{what}: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    message = _COLOUR.sub("", str(error)).partition("Arguments received by")[0]
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame[0])
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return " ".join(message.split()) + place


def locate(key: str, target: str) -> Callable[..., Any]:
    module, _, name = target.rpartition(".")
    try:
        # The module by name first, or its own failure to import would pass for its absence.
        try:
            with nullcontext() if module in sys.modules else _kept_files(target):
                function = pkgutil.resolve_name(f"{module}:{name}")
        except ModuleNotFoundError as error:
            if error.name != module or "." not in module:
                raise
            function = pkgutil.resolve_name(target)
    except TrialrunError:
        raise
    except Exception as error:
        if module == from_python.MODULE and getattr(error, "name", None) in (module, name):
            raise from_python.not_stored(key) from error
        raise ConfigError(
            f"{key}._target_={target} cannot be imported: {_cause(error)}. Give MODULE.FUNCTION, "
            "for a module that is installed or in the working folder."
        ) from error
    if not callable(function):
        raise ConfigError(f"{key}._target_={target} is not a function or a class. Name one.")
    return typing.cast(Callable[..., Any], function)


def _instantiate_nested(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_instantiate_nested(f"{key}.{index}", item) for index, item in enumerate(value)]
    if isinstance(value, dict) and "_target_" in value:
        return instantiate(key, Target.model_validate(value))
    return value


@cache
def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    annotated = function.__init__ if inspect.isclass(function) else function
    try:
        return typing.get_type_hints(annotated, include_extras=True)
    except (NameError, TypeError):
        return {}


def _unpacked_keys(hint: Any) -> dict[str, Any]:
    """The keys that `**settings: Unpack[…]` stands for."""
    if typing.get_origin(hint) is not typing.Unpack:
        return {}
    return typing.get_type_hints(typing.get_args(hint)[0], include_extras=True)


@cache
def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    found: dict[str, inspect.Parameter] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        keys = _unpacked_keys(_hints(function).get(name))
        optional = {
            key: inspect.Parameter(key, parameter.KEYWORD_ONLY, default=None) for key in keys
        }
        found |= optional or {name: parameter}
    return found


def _find_mismatches(
    key: str, target: str, parameters: Mapping[str, inspect.Parameter], given: Mapping[str, Any]
) -> Iterator[str]:
    named = {
        name: parameter
        for name, parameter in parameters.items()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in sorted(given.keys() - named.keys()):
            yield f"{target} takes no {key}.{name}. {did_you_mean(name, named, f'{key}.')}"
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in given:
            yield f"{target} needs {name}. Add +{key}.{name}=VALUE."


@cache
def _adapters(function: Callable[..., Any]) -> dict[str, TypeAdapter[Any]]:
    """A validator for each parameter whose annotation describes plain values."""
    hints = {
        key: annotation
        for name, hint in _hints(function).items()
        for key, annotation in (_unpacked_keys(hint) or {name: hint}).items()
    }
    adapters: dict[str, TypeAdapter[Any]] = {}
    for name in hints.keys() - {"return", "spec", "context", "timeline"}:
        try:
            adapters[name] = TypeAdapter(hints[name])
        except PydanticUserError:
            continue
    return dict(sorted(adapters.items()))
