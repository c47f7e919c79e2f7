"""Syncing folders to whichever stores they belong to, where any store may be out of reach."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from runner.errors import DataError, TrialrunError
from runner.store.folder import Folder
from runner.tracking.address import Address
from runner.tracking.mirror import Mirror
from runner.tracking.store import SILENT, explain

# Runs that start together race to create what they share, such as a dataset, and the losers fail.
# A store that fails slowly is not asked again.
_ATTEMPTS = 3
_SECONDS_TO_RETRY = 8


class Mirrors:
    def __init__(self, on_progress: Callable[[], None] = lambda: None) -> None:
        self._on_progress = on_progress
        self._open: dict[Address, Mirror] = {}

    @contextmanager
    def at(self, address: Address) -> Iterator[Mirror]:
        """The mirror for a store. Whatever goes wrong with it comes out as a `TrialrunError`."""
        try:
            if address not in self._open:
                self._open[address] = Mirror(address, self._on_progress)
            yield self._open[address]
        except DataError:  # A folder's fault, not the store's.
            raise
        except Exception as error:
            self._open.pop(address, None)  # Its database may have been deleted.
            raise TrialrunError(explain(error, address)) from error

    def sync(self, folder: Folder, uri: str | None = None, *, revive: bool = True) -> str | None:
        """The problem, if there was one."""
        deadline, problem = time.monotonic() + _SECONDS_TO_RETRY, None
        for _ in range(_ATTEMPTS):
            try:
                with self.at(Address.of(folder, uri)) as mirror:
                    mirror.sync(folder, revive=revive)
            except TrialrunError as error:
                problem = str(error)
            else:
                return None
            if time.monotonic() > deadline:
                break
        return problem

    def sync_all(self, folders: Iterable[Folder], *, revive: bool) -> Iterator[str]:
        """A problem for each folder that has one. A silent server is waited for only once."""
        silent: dict[Address, str] = {}
        for folder in folders:
            try:
                address = Address.of(folder)
            except TrialrunError as error:
                yield str(error)
                continue
            if problem := silent.get(address) or self.sync(folder, revive=revive):
                if SILENT in problem:
                    silent[address] = problem
                yield problem
