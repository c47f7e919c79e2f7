"""Where a sweep's trials go: what the scheduler asks of a launcher, and which one was chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from runner.config.compose import Composer, apply_values
from runner.config.overrides import Override
from runner.config.tree import Tree
from runner.workers.jobs import Answer, Job

GROUP = "hydra/launcher"
_SETTINGS = "hydra.launcher."
_OUR_POOL = "warm"


class CacheAffinity(IntEnum):
    """Which worker has cached what a job needs, from the worst case to the best."""

    BUSY_WORKER = 0
    NONE = 1
    IDLE_WORKER = 2


class Launcher(Protocol):
    @property
    def has_room(self) -> bool: ...

    def affinity(self, key: str) -> CacheAffinity: ...

    def submit(self, job: Job, key: str, minutes: float | None) -> None:
        """Jobs with the same `key` may share an engine. After `minutes`, a job is ended."""

    def answers(self, timeout: float) -> Sequence[tuple[Job, Answer]]:
        """Wait for news of the jobs."""

    def release(self, job: Job) -> None:
        """Let a trial that has been evaluated go on."""

    def interrupt(self, number: int) -> None:
        """Have every running trial save itself and stop."""


@dataclass(frozen=True)
class LauncherChoice:
    """Hydra's `hydra/launcher` option and its settings, frozen like the rest of a plan."""

    name: str
    settings: Tree

    @classmethod
    def compose(
        cls, composer: Composer, choices: Sequence[Override], overrides: Sequence[Override]
    ) -> "LauncherChoice":
        typed = [word for word in overrides if word.key == GROUP or word.key.startswith(_SETTINGS)]
        hydra = composer.hydras_own([*choices, *typed])
        return cls(hydra["runtime"]["choices"][GROUP], hydra["launcher"])

    def amend(self, composer: Composer, overrides: Sequence[Override]) -> "LauncherChoice":
        if any(override.key == GROUP and override.value != self.name for override in overrides):
            return self.compose(composer, [], overrides)
        typed = [override for override in overrides if override.key.startswith(_SETTINGS)]
        tree = apply_values({"hydra": {"launcher": self.settings}, "choices": {}}, typed)
        return LauncherChoice(self.name, tree["hydra"]["launcher"])

    @property
    def is_ours(self) -> bool:
        return self.name == _OUR_POOL
