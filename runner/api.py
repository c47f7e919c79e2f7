"""The functions behind `import trialrun`."""

import shlex
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.compose import Composer
from runner.config.config import Config
from runner.config.overrides import parse_overrides, spell
from runner.environment import prepare_environment
from runner.record.folder import Folder
from runner.record.result import Best
from runner.run.launch import start
from runner.status import Status

Overrides = str | Sequence[str] | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """How a run ended. The same is in the `result.json` of its folder."""

    id: str
    folder: Path
    status: Status
    reason: str
    step: int
    overrides: list[str]
    metrics: dict[str, float | None]
    """The last value of each. One that is not finite is None."""
    best: Best
    weights_sha256: str | None

    @classmethod
    def _of(cls, folder: Folder) -> "RunResult":
        stored: dict[str, Any] = dict(folder.result()) | {"folder": folder.path}
        return cls(**{name: stored[name] for name in cls.__dataclass_fields__})


def run(overrides: Overrides = (), *, config_dir: str | Path | None = None) -> RunResult:
    """Train one run in this process, as `trialrun OVERRIDES` would.

    A bad setting raises a `TrialrunError`. A run that diverges or pauses returns with that status.
    """
    prepare_environment()
    words = _words(overrides)
    config = Config.new(Composer(config_dir).compose(parse_overrides(words)))
    folder = start(config, words, print_id=False)
    _pass_on_interruption(folder)
    return RunResult._of(folder)


def _words(overrides: Overrides) -> list[str]:
    if isinstance(overrides, Mapping):
        return [
            f"{key}={spell(str(value) if isinstance(value, Path) else value)}"
            for key, value in overrides.items()
        ]
    return shlex.split(overrides) if isinstance(overrides, str) else list(overrides)


def _pass_on_interruption(folder: Folder) -> None:
    """The signal was held back until all was saved. A loop over runs must still end at Ctrl-C."""
    result = folder.result()
    if result.status is Status.INTERRUPTED and result.exit_code:
        signal.raise_signal(result.exit_code - 128)
