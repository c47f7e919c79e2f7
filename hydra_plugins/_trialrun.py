"""trialrun's Hydra plugins. Hydra insists that they live in this package.

The underscore keeps other Hydra programs from loading them: trialrun registers them itself.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class UserFoldersFirst(SearchPathPlugin):
    """Left alone, Hydra lets a packaged config beat the user's one of the same name."""

    paths: ClassVar[Sequence[str]] = ()

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for path in reversed(self.paths):
            search_path.prepend("user", path)


class TrialrunSweeper(Sweeper):
    """Hands the whole multirun to the application, which has the overrides as they were typed.

    Hydra is not shown the swept ones: it would refuse a key that only some choices have.
    """

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._application, self.config = task_function, config

    def sweep(self, arguments: list[str]) -> Any:
        return self._application(self.config)
