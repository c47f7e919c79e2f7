"""Showing the warnings of the user's own code, while those of libraries stay in the log."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from runner.usercode.user_code import is_user_file
from runner.utils.terminal import warn

_MOST_SHOWN = 20
# These stand between a call of `warn` or `warning` and this module.
_GO_BETWEENS = (__name__, "warnings", "logging", "tensorflow.python.autograph")


@contextmanager
def showing_user_warnings() -> Iterator[None]:
    """Show each distinct `warnings.warn` and `logging.warning` of the user's code once."""
    shown: set[str] = set()
    show_warning, make_record = warnings.showwarning, logging.getLogRecordFactory()

    def show(message: str) -> None:
        if message in shown or len(shown) >= _MOST_SHOWN or not _is_called_by_user():
            return
        shown.add(message)
        warn(message)
        if len(shown) == _MOST_SHOWN:
            warn("any further warnings of your code are only in run.log.")

    def on_warning(message: Warning | str, *details: Any, **options: Any) -> None:
        show(str(message))
        show_warning(message, *details, **options)

    def on_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if (record.levelno or 0) >= logging.WARNING:
            with suppress(TypeError, ValueError):  # Logging itself reports a bad format.
                show(record.getMessage())
        return record

    # Not a handler, with which the user's own `logging.basicConfig` would do nothing.
    logging.setLogRecordFactory(on_record)
    warnings.showwarning = on_warning
    try:
        yield
    finally:
        warnings.showwarning = show_warning
        logging.setLogRecordFactory(make_record)


def _is_called_by_user() -> bool:
    """By the stack, since a library's `stacklevel` puts the user's file on its own warnings."""
    frame = inspect.currentframe()
    while frame:
        module = f"{frame.f_globals.get('__name__')}."
        if not any(module.startswith(f"{name}.") for name in _GO_BETWEENS):
            return is_user_file(frame.f_code.co_filename)
        frame = frame.f_back
    return False
