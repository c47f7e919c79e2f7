"""Going over a whole plan before any of it runs: what it will try, and whether it can."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from runner.artifacts.references import with_references_pinned
from runner.config.config import Config
from runner.config.settings import REFERENCES, SweepSettings
from runner.config.tree import ABSENT, select
from runner.sweep.checks import Problems, check_builds, check_settings, check_sweep, probe_points
from runner.sweep.grid import grid_points
from runner.sweep.machine import Shares, share_machine
from runner.sweep.plan import Plan
from runner.sweep.pool import Pool
from runner.sweep.space import Point, words_for
from runner.utils import user_code
from runner.utils.terminal import warn


@dataclass(frozen=True)
class Survey:
    plan: Plan
    points: list[Point]
    """All of a grid's, or those that stand for a search's space."""

    @classmethod
    def of(cls, plan: Plan) -> "Survey":
        sweep = plan.tree_for({})["sweep"]
        if sweep["method"] != "grid":
            return cls(plan, list(probe_points(plan)))
        points = [
            *map(plan.completed, plan.earlier_points),
            *grid_points(plan, sweep.get("zip") or []),
        ]
        return cls(plan, list({tuple(words_for(point)): point for point in points}.values()))

    @cached_property
    def config(self) -> Config:
        """The sweep's own, which is its first sound point's with the `sweep` section."""
        problems = Problems()
        for _, config in check_settings(self.plan, self.points, problems):
            return config
        raise problems.error()

    @property
    def settings(self) -> SweepSettings:
        assert self.config.settings.sweep
        return self.config.settings.sweep

    @property
    def is_grid(self) -> bool:
        return self.settings.method == "grid"

    @property
    def trials(self) -> int | None:
        return self.trials_with(len(self.points) if self.is_grid else 0)

    def trials_with(self, configs: int) -> int | None:
        """How many there will be in all, when so many configs are known already."""
        if self.settings.is_open_ended:
            return None
        return max(configs, self.settings.trials or 0) * len(self.plan.repeats)

    @cached_property
    def shares(self) -> Shares:
        return share_machine(self.config.settings, self.settings.workers, self.trials)

    def pool(self) -> Pool:
        ours = (
            each for each in user_code.targets_in(self.plan.bases) if each.startswith("runner.")
        )
        return Pool(
            self.shares.workers, self.shares.gpus, {each.rpartition(".")[0] for each in ours}
        )

    def checked(self, pool: Pool, code: Path | None) -> tuple["Survey", list[Config]]:
        """Raise every problem at once. Or else return the survey with the data's digests fixed,
        and configs that between them name all of the user's code."""
        plan, problems = self.plan, Problems()
        check_sweep(plan, self.config.settings, problems)
        plan = replace(plan, references=self._references())
        in_range = check_settings(plan, self.points, problems)
        built, found = check_builds(
            in_range,
            pool,
            code,
            problems,
            on_cpu=not plan.launcher.is_ours,
            is_new=not plan.data_digests,
        )
        if problems:
            raise problems.error()
        for warning in dict.fromkeys(each for done in found.values() for each in done.warnings):
            warn(warning)
        digests = {key: done.data_digest for key, done in found.items() if done.data_digest}
        pins = {key: done.data_pins for key, done in found.items() if done.data_pins}
        plan = replace(
            plan,
            data_digests={**plan.data_digests, **digests},
            data_pins={**plan.data_pins, **pins},
        )
        return replace(self, plan=plan), built

    def _references(self) -> dict[str, str]:
        """What each REF among the settings means now, before `last` is this sweep."""
        found = dict(self.plan.references)
        for key in REFERENCES:
            axis, pin = self.plan.axes.get(key), REFERENCES[key]
            for ref in axis.dimension.bounds if axis else [select(self.config.tree, key)]:
                if ref and ref not in found:
                    alone = self.config.updated(
                        dict.fromkeys(REFERENCES) | {key: ref, "pinned": {}}
                    )
                    if (fixed := with_references_pinned(alone).value(pin)) is not ABSENT:
                        found[str(ref)] = fixed
        return found
