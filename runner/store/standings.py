"""`leaderboard.json`: how a sweep's configs ranked when it last stopped, for MLflow to show."""

import json
from typing import Self

from pydantic import BaseModel, ConfigDict

from runner.store.folder import STANDINGS, SweepFolder
from runner.store.formats import FORMAT, require_known_format
from runner.utils.files import to_json


class Standing(BaseModel):
    model_config = ConfigDict(frozen=True)
    cells: list[str]
    """Its row of the leaderboard."""
    mean: float | None
    spread: float | None
    trials: list[int]
    """The best first."""


class Standings(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    headings: list[str]
    configs: list[Standing]
    """The best first."""
    verdict: str | None

    @property
    def has_repeats(self) -> bool:
        """Whether a config is judged by several seeds or folds."""
        return any(len(config.trials) > 1 for config in self.configs)

    @classmethod
    def read(cls, folder: SweepFolder) -> Self | None:
        """None if the sweep has written none."""
        if not (folder.path / STANDINGS).exists():
            return None
        with folder.reading(STANDINGS) as text:
            stored = dict(json.loads(text))
            require_known_format(stored.get("format"), folder.path / STANDINGS)
            return cls.model_validate(stored)

    def write(self, folder: SweepFolder) -> None:
        folder.write_checksummed(STANDINGS, to_json(self.model_dump(), indent=1) + "\n")
