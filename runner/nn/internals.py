"""Using a library's private names, which any of its releases may rename."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial, update_wrapper
from types import ModuleType
from typing import Any

from runner.errors import ConfigError
from runner.utils.terminal import warn


def find(name: str, owner: object = None) -> Any:
    """An attribute of `owner`, or without one the object at an import path. None if it is gone."""
    try:
        return pkgutil.resolve_name(name) if owner is None else getattr(owner, name)
    except (ImportError, AttributeError):
        return None


def require(library: ModuleType, name: str, owner: object = None) -> Any:
    """Like `find`, for a name that nothing public can replace."""
    if (found := find(name, owner)) is None:
        raise make_version_error(library, name)
    return found


def make_version_error(library: ModuleType, name: str) -> ConfigError:
    return ConfigError(
        f"trialrun needs {name}, which {library.__name__} {library.__version__} lacks or has "
        "changed. Install a version that trialrun supports: `pip check` shows which."
    )


@cache
def warn_of_fallback(library: ModuleType, name: str, effect: str) -> None:
    warn(f"{library.__name__} {library.__version__} lacks or has changed {name}, so {effect}.")


@contextmanager
def overriding(owner: object, method: str, function: Callable[..., Any]) -> Iterator[None]:
    """Replace one object's method with `function`, which gets the original as first argument."""
    own, original = vars(owner), getattr(owner, method)
    # Keras marks its default methods, and they behave differently once the mark is gone.
    earlier, own[method] = own.get(method), update_wrapper(partial(function, original), original)
    try:
        yield
    finally:
        del own[method]
        if earlier:
            own[method] = earlier


@contextmanager
def swapping(owner: object, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Give an object other attributes for a while, unseen by Keras's tracking."""
    own = vars(owner)
    earlier = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(earlier)
