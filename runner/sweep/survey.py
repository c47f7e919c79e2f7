"""Going over a whole plan before any of it runs: what it will try, and whether it can."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from runner import user_code
from runner.config.config import Config
from runner.config.settings import SweepSettings
from runner.sweep.checks import Problems, check_builds, check_settings, check_sweep, corner_points
from runner.sweep.grid import grid_points
from runner.sweep.machine import Shares, share_machine
from runner.sweep.plan import Plan
from runner.sweep.pool import Pool
from runner.sweep.space import Point


@dataclass(frozen=True)
class Survey:
    plan: Plan
    config: Config
    """The sweep's own, which is its first point's with the `sweep` section."""
    settings: SweepSettings
    points: list[Point]
    """All of a grid's, or the corners of a search's space."""
    problems: Problems

    @classmethod
    def of(cls, plan: Plan) -> "Survey":
        """Settle what the sweep is. This needs no TensorFlow."""
        sweep, problems = plan.tree_for(next(corner_points(plan)))["sweep"], Problems()
        if sweep["method"] == "grid":
            points = list(grid_points(plan, sweep.get("zip") or []))
        else:
            points = list(corner_points(plan))
        first = next(check_settings(plan, points, problems), None)
        if first is None:
            problems.raise_if_any()
        assert first
        config = first[1]
        assert config.settings.sweep
        problems = Problems()  # The whole check will come across the same ones.
        check_sweep(plan, config.settings, problems)
        return cls(plan, config, config.settings.sweep, points, problems)

    @property
    def is_grid(self) -> bool:
        return self.settings.method == "grid"

    @property
    def trials(self) -> int | None:
        configs = len(self.points) if self.is_grid else self.settings.trials
        return configs and configs * len(self.plan.seeds)

    @cached_property
    def shares(self) -> Shares:
        return share_machine(self.config.settings, self.settings.workers, self.trials)

    @contextmanager
    def pool(self) -> Iterator[Pool]:
        ours = (
            each for each in user_code.targets_in(self.plan.bases) if each.startswith("runner.")
        )
        shares = self.shares
        with Pool(shares.workers, shares.gpus, {each.rpartition(".")[0] for each in ours}) as pool:
            yield pool

    def check(self, pool: Pool, code: Path | None) -> list[Config]:
        """Raise every problem at once, or return configs that between them name all the code."""
        in_range = check_settings(self.plan, self.points, self.problems)
        built = check_builds(self.plan, in_range, pool, code, self.problems)
        self.problems.raise_if_any()
        return built
