"""trialrun's Hydra plugins. Hydra insists that they live in this package.

The underscore keeps other Hydra programs from loading them: trialrun registers them itself.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin


class UserFoldersFirst(SearchPathPlugin):
    """Left alone, Hydra lets a packaged config beat the user's one of the same name."""

    folders: ClassVar[Sequence[Path]] = ()

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in reversed(self.folders):
            search_path.prepend("user", f"file://{folder}")
