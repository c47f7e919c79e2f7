"""Reading a run's tags as they are now, with the changes that people have made in MLflow."""

from functools import cached_property
from typing import TYPE_CHECKING

from runner.errors import TrialrunError
from runner.store.folder import Folder
from runner.store.logged import Logged
from runner.tracking.address import Address
from runner.tracking.description import find_unsent, given_tags
from runner.utils.terminal import warn

if TYPE_CHECKING:
    from runner.tracking.mirror import Mirrors


class TagReader:
    def __init__(self) -> None:
        self._failed: set[Address | None] = set()

    @cached_property
    def _mirrors(self) -> "Mirrors":
        from runner.tracking.mirror import Mirrors  # MLflow takes seconds to import.

        return Mirrors()

    def read(self, folder: Folder) -> dict[str, str]:
        """A store that fails is asked only once. Its runs then have the tags of their folders."""
        present, address = {}, None
        try:
            if (address := Address.of(folder)).exists and address not in self._failed:
                with self._mirrors.at(address) as mirror:
                    present = run.tags if (run := mirror.find(folder)) else {}
        except TrialrunError as error:
            if address not in self._failed:
                warn(f"{error} Tags that were changed there are not seen.")
            self._failed.add(address)
        return present | find_unsent(given_tags(folder.config(), Logged.read(folder)), present)
