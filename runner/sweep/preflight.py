"""Going over a whole plan before any of it runs: what it will try, where, and whether it can."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.artifacts.references import with_references_pinned
from runner.config.config import Config
from runner.config.dimensions import Interval
from runner.config.overrides import spell
from runner.config.settings import REFERENCES, SweepSettings
from runner.config.tree import ABSENT, is_under, select
from runner.errors import ConfigError, TrialrunError, did_you_mean
from runner.store.provenance import processor
from runner.sweep.checks import (
    CheckProblems,
    check_builds,
    check_settings,
    check_sweep,
    probe_points,
)
from runner.sweep.folds import FOLDS, can_score_folds, with_folds
from runner.sweep.plan import SweepPlan, expected_sharing
from runner.sweep.routing import is_traced
from runner.sweep.space import REPEATED, Axis, Point, words_for
from runner.usercode import user_code
from runner.utils.redaction import redact_message
from runner.utils.terminal import say, warn
from runner.workers.jobs import Done
from runner.workers.pool import Pool
from runner.workers.shares import Shares, listed_gpus, share_machine, usable_gpus

MOST_TRIALS = 100_000
# Assumed for a search without a number of trials, to decide whether XLA will save time.
_GUESSED_TRIALS = 100


def grid_points(plan: SweepPlan, zipped: Sequence[Any]) -> Iterator[Point]:
    """Each distinct point. Those that can share a compiled engine come one after the other."""
    bundles = _bundles(plan, zipped)
    repeats = math.prod(plan.axes[key].dimension.size for key in REPEATED if key in plan.axes)
    size = repeats * math.prod(bundle[0].dimension.size for bundle in bundles)
    if size > MOST_TRIALS:
        raise ConfigError(
            f"This grid has {size:,} points, and the most is {MOST_TRIALS:,}. Sweep fewer values, "
            "or search them with sweep=random or sweep=tpe."
        )
    bundles.sort(key=lambda bundle: not any(is_traced(axis.key) for axis in bundle))
    keys = [axis.key for bundle in bundles for axis in bundle]
    seen = set()
    for rows in itertools.product(*(zip(*map(_values, bundle), strict=True) for bundle in bundles)):
        point = plan.applicable(dict(zip(keys, itertools.chain(*rows), strict=True)))
        if (spelt := spell(point)) not in seen:
            seen.add(spelt)
            yield point


def _values(axis: Axis) -> Iterator[Any]:
    assert not isinstance(axis.dimension, Interval)
    return iter(axis.dimension)


def _bundles(plan: SweepPlan, zipped: Sequence[Any]) -> list[list[Axis]]:
    """The axes, with those that vary together in one list."""
    free = {key: plan.axes[key] for key in plan.varied}
    for axis in free.values():
        if isinstance(axis.dimension, Interval):
            raise ConfigError(
                f"{axis.key}={axis.text} is an interval, which a grid cannot list. Add sweep=tpe "
                "or sweep=random to search it, or give values."
            )
    bundles = []
    for keys in [zipped] if zipped and isinstance(zipped[0], str) else zipped:
        for key in keys:
            if key not in free or keys.count(key) > 1:
                hint = did_you_mean(key, free.keys() - {key})
                raise ConfigError(
                    f"sweep.zip can list each swept setting once, but it has {key}. {hint}"
                )
        bundle = [free.pop(key) for key in keys]
        if len({axis.dimension.size for axis in bundle}) > 1:
            sizes = ", ".join(f"{axis.key} has {axis.dimension.size}" for axis in bundle)
            raise ConfigError(f"The keys in sweep.zip need equally many values, but {sizes}.")
        bundles.append(bundle)
    return [*filter(None, bundles), *([axis] for axis in free.values())]


@dataclass(frozen=True)
class Preflight:
    """A plan with its points, and what checking them has found out."""

    plan: SweepPlan
    points: list[Point]
    """All of a grid's, or those that stand for a search's space."""
    gpus: list[str] | None = None
    """Those that the trials can use, once that has been checked."""
    warned: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, plan: SweepPlan) -> "Preflight":
        sweep = plan.tree_for({})["sweep"]
        if sweep["method"] != "grid":
            return cls(plan, list(probe_points(plan)))
        points = [
            *map(plan.complete, plan.earlier_points),
            *grid_points(plan, sweep.get("zip") or []),
        ]
        return cls(plan, list({tuple(words_for(point)): point for point in points}.values()))

    @cached_property
    def config(self) -> Config:
        """The sweep's config: that of its first valid point, with the `sweep` section."""
        problems = CheckProblems()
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
        settings = self.config.settings
        gpus = listed_gpus(settings) if self.gpus is None else self.gpus
        bytes_each = self.plan.worker_bytes if self.plan.launcher.is_ours else 0
        return share_machine(settings, self.settings.workers, self.trials, gpus, bytes_each)

    @property
    def pins(self) -> dict[str, Any]:
        """What the sweep decides for its trials. Elsewhere, each decides for itself."""
        pins = {"pinned.threads": self.shares.threads, "pinned.processor": processor()}
        return pins if self.plan.launcher.is_ours else {}

    @property
    def sharing(self) -> int:
        trials, is_ours = self.trials or _GUESSED_TRIALS, self.plan.launcher.is_ours
        return expected_sharing(self.plan, trials, self.shares.workers) if is_ours else 1

    def pool(self) -> Pool:
        targets = user_code.targets_in(self.plan.bases)
        modules = {name.rpartition(".")[0] for name in targets if name.startswith("runner.")}
        return Pool(self.shares.workers, self.shares.gpus, modules)

    def check(self, pool: Pool, code: Path | None) -> tuple["Preflight", list[Config]]:
        """Check the trials, and raise all their problems at once.

        Returns a copy with the data's digests fixed, and configs that name all the user's code.
        A new search of small data comes back with folds.
        """
        checked, configs, found = self.check_as_planned(pool, code)
        is_new_search = found and not (self.is_grid or self.plan.data_digests)
        if is_new_search and (folded := with_folds(self.plan, self.config, found[0])):
            # Only the data knows whether it can be folded: it may be in order of time, or be split.
            with suppress(TrialrunError):
                over_folds = replace(self, plan=folded).check_as_planned(pool, code)
                if can_score_folds(self.config, found, over_folds[2]):
                    checked, configs, found = over_folds
                    say(
                        f"The data is small, so each config is scored on {FOLDS} folds. For one "
                        "validation split, set data.folds=null."
                    )
        self.warn_once(text for done in found for text in done.warnings)
        pool.resize(checked.shares.workers, checked.shares.gpus)
        return checked, configs

    def check_as_planned(
        self, pool: Pool, code: Path | None
    ) -> tuple["Preflight", list[Config], list[Done]]:
        plan, problems = self.plan, CheckProblems()
        check_sweep(plan, self.config, problems)
        plan = replace(plan, references=self._references())
        gpus = listed_gpus(self.config.settings)
        if plan.launcher.is_ours:
            gpus = usable_gpus(gpus, pool)
            pool.resize(pool.size, replace(self, gpus=gpus).shares.gpus)
        in_range = check_settings(plan, self.points, problems)
        built, found = check_builds(
            in_range,
            pool,
            code,
            problems,
            on_cpu=not plan.launcher.is_ours,
            is_new=not plan.data_digests,
            pins=self.pins,
            varies_data="${" in str(self.config.tree["data"])
            or any(is_under(key, "data", "train.batch_size") for key in plan.varied),
        )
        if problems:
            raise problems.error()
        digests = {key: done.data_digest for key, done in found.items() if done.data_digest}
        pins = {key: done.data_pins for key, done in found.items() if done.data_pins}
        plan = replace(
            plan,
            data_digests={**plan.data_digests, **digests},
            data_pins={**plan.data_pins, **pins},
            worker_bytes=plan.worker_bytes or max([0, *(done.bytes for done in found.values())]),
        )
        checked = replace(self, plan=plan, gpus=gpus)
        return checked, list(map(plan.with_data_pins, built)), [*found.values()]

    def warn_once(self, warnings: Iterable[str]) -> None:
        """Show those warnings of a check or a trial that this sweep has not shown yet."""
        for warning in map(redact_message, warnings):
            # Each fold has its own counts of the same thing.
            kind = re.sub(r"\b\d[\d,.]*", "", warning) if len(self.plan.folds) > 1 else warning
            if kind not in self.warned:
                self.warned.add(kind)
                warn(warning)

    def _references(self) -> dict[str, str]:
        """What each REF among the settings means now, before `last` is this sweep."""
        found = dict(self.plan.references)
        for key, pin in REFERENCES.items():
            axis = self.plan.axes.get(key)
            for ref in axis.dimension.bounds if axis else [select(self.config.tree, key)]:
                if ref and ref not in found:
                    alone = self.config.with_values(
                        dict.fromkeys(REFERENCES) | {key: ref, "pinned": {}}
                    )
                    if (fixed := with_references_pinned(alone).value(pin)) is not ABSENT:
                        found[str(ref)] = fixed
        return found
