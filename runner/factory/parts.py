"""Opening the data, whether for a run or to score a trained model."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Unpack, cast

from runner.config.settings import Settings, Target
from runner.config.targets import as_config_error, instantiate, locate
from runner.core.source import Array, Context, Source, source_extras
from runner.core.spec import TargetKind
from runner.datasets.adjusted import Augmented, Pixels, UserAugment
from runner.datasets.input_plan import WHITE
from runner.datasets.planned import Planned
from runner.datasets.splits import Splitting
from runner.datasets.users import ReadOptions, Returned, as_source
from runner.errors import ConfigError
from runner.usercode.user_code import is_ours


def wanted_by(task: Target) -> TargetKind | None:
    return getattr(locate("task", task.target), "target", None)


def context_of(
    settings: Settings, pins: dict[str, Any] | None, split_codes: Array | None = None
) -> Context:
    return Context(
        wanted_by(settings.task),
        settings.seed,
        settings.train.batch_size,
        pins or {},
        split_codes,
        steps=settings.train.steps,
        is_batch_size_given="train.batch_size" in settings.pinned.given,
        is_test_asked="data.test_fraction" in settings.pinned.given,
        embeds_columns=settings.model.embeds_columns,
    )


def open_source(data: Target, context: Context, returned: dict[str, Any] | None = None) -> Source:
    """`returned` keeps the arrays of a user's function, for later calls with its arguments."""
    parameters = inspect.signature(locate("data", data.target)).parameters
    takes_any = not is_ours(data.target) and any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    # These settings are ours, unless the function asks for one of the same name.
    ours = {
        key: value
        for key, value in data.arguments.items()
        if key in (*ReadOptions.__annotations__, "augment")
        and key not in parameters
        and not (takes_any and not _names_a_function(value))
    }
    theirs = {key: value for key, value in data.arguments.items() if key not in ours}
    augment = ours.pop("augment", None)
    reading = _check_settings(_reading, ours)
    if is_ours(data.target):
        source = _open_our_source(Target(_target_=data.target, **theirs), context, reading)
    else:
        source = _open_users_source(
            data.target, theirs, parameters.keys(), context, reading, returned
        )
    if data.arguments.get("train_on_val") and source.size("val"):
        raise ConfigError(
            "This data is a Source of your own, so its validation examples cannot be moved into "
            "training. Have it give them as training data, and start a new run."
        )
    if augment is None or context.spec:
        return source
    return cast(Source, Augmented(source, _make_augment(augment), context))


def _open_our_source(data: Target, context: Context, reading: ReadOptions) -> Source:
    source: Source = instantiate("data", data, context=context)
    extras = source_extras(source)
    encoding, scale = extras.encoding or {}, reading.get("scale", "auto")
    are_pixels = encoding.get("kind") == "images" or encoding.get("scale") == WHITE
    are_pixels |= not encoding and len(source.spec.input_shape) == 3
    # A source that follows a plan scales by itself, and one that acts feeds the model by itself.
    are_pixels &= not isinstance(source, Planned) and extras.act_every is None
    for key, value in reading.items():
        if value not in ("auto", None) and not (key == "scale" and are_pixels):
            needs = "images" if key == "scale" else "a pipeline of your own"
            raise ConfigError(f"data.{key} is for {needs}, not for this data. Leave it out.")
    return cast(Source, Pixels.of(source, scale, context)) if are_pixels else source


def _open_users_source(
    target: str,
    given: dict[str, Any],
    taken: Collection[str],
    context: Context,
    reading: ReadOptions,
    kept: dict[str, Any] | None,
) -> Source:
    # The split is ours to make, even if the user's function asks for its settings too.
    ours = {key: given[key] for key in Splitting.__annotations__ if key in given}
    theirs = {key: value for key, value in given.items() if key in taken or key not in ours}
    splitting = _check_settings(_splitting, ours)
    seed = splitting.get("split_seed", 0)
    kept, key = {} if kept is None else kept, repr((target, theirs, seed))
    if (returned := kept.get(key)) is None:
        kept.clear()
        returned = Returned.by(
            partial(instantiate, "data", Target(_target_=target, **theirs)), seed
        )
    with as_config_error(f"What {target} returned cannot be used"):
        source = as_source(returned, context, splitting, reading)
    if returned.are_arrays:
        kept[key] = returned
    return source


def _names_a_function(value: Any) -> bool:
    return isinstance(value, dict) and "_target_" in value


def _make_augment(given: Any) -> UserAugment:
    if not _names_a_function(given):
        raise ConfigError(
            f"data.augment={given} names no function. Set data.augment._target_=MODULE.FUNCTION."
        )
    node = Target.model_validate(given)
    function = locate("data.augment", node.target)
    if inspect.isclass(function):
        return UserAugment(node.target, instantiate("data.augment", node), {})
    try:
        inspect.signature(function).bind_partial(**node.arguments)
    except TypeError as error:
        raise ConfigError(f"data.augment does not fit {node.target}: {error}.") from error
    return UserAugment(node.target, function, node.arguments)


def _check_settings(function: Callable[..., Any], settings: dict[str, Any]) -> Any:
    return instantiate("data", Target(_target_=f"{__name__}.{function.__name__}", **settings))


def _splitting(**settings: Unpack[Splitting]) -> Splitting:
    return settings


def _reading(**settings: Unpack[ReadOptions]) -> ReadOptions:
    return settings
