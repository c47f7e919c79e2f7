"""Keeping what a trial's script writes in the trial's folder."""

from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from runner.scripts.path_internals import redirecting
from runner.scripts.view import collect_outputs, set_up_view


@contextmanager
def writing_into(outputs: Path, working: Path) -> Iterator[None]:
    """Run as if in `working`, but leave all that is written in `outputs`, and read it back."""
    try:
        view = set_up_view(outputs, working)
        with chdir(f"{view.root}{working.resolve()}"), redirecting(view):
            yield
    finally:
        collect_outputs(outputs, working)
