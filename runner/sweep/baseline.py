"""The user's own config, which a search tries first and may search around.

Some of its values are not in the settings: a function's defaults, or a compiled optimizer's. A
worker finds those out before the search begins, and the plan keeps them.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from runner.artifacts.references import with_references_pinned
from runner.config.compose import unknown_key
from runner.config.config import Config
from runner.config.given import used_in
from runner.config.script import declared_in
from runner.config.tree import ABSENT, Tree, is_under, select
from runner.errors import ConfigError, DataError
from runner.store.folder import Folder, SweepFolder
from runner.store.provenance import observe_provenance
from runner.sweep.around import axis_around
from runner.sweep.plan import SweepPlan
from runner.sweep.preflight import Preflight
from runner.sweep.space import REPEATED, SWEEP_WIDE, Axis
from runner.usercode import user_code
from runner.utils.terminal import say
from runner.workers.jobs import Check, Done, Train
from runner.workers.pool import Pool

_OF_AN_OPTIMIZER = ("optimizer.lr", "optimizer.momentum", "optimizer.weight_decay")


def with_baseline(preflight: Preflight, pool: Pool, code: Path | None) -> Preflight:
    """A new search with what the user's code supplies, and with the ranges around its values."""
    plan, around = preflight.plan, preflight.settings.around
    config, used = preflight.config, Tree()
    if plan.baseline is not None:
        try:
            config = plan.trial_config(plan.baseline, plan.repeats[0])
            used = _find_supplied(preflight, config, pool, code)
        except (ConfigError, DataError) as error:
            if plan.has_default_space or not plan.varied:
                raise
            say(f"Without the swept values there is no config to start from. {error}")
            plan = replace(plan, has_baseline=False)
    axes = plan.axes | {key: _axis_for(key, plan, config, used) for key in around}
    if plan.has_default_space and used.get("optimizer"):
        axes = {key: axis for key, axis in axes.items() if not is_under(key, "optimizer")}
        axes |= {key: axis_around(key, used[key]) for key in _OF_AN_OPTIMIZER if used.get(key)}
    supplied = {key: used[key] for key in axes if key in used}
    return Preflight.of(replace(plan, axes=axes, supplied=supplied))


def _axis_for(key: str, plan: SweepPlan, config: Config, used: Tree) -> Axis:
    if key in plan.axes:
        raise ConfigError(f"{key} is in sweep.around, and has values of its own. Drop one of them.")
    if is_under(key, *REPEATED, *SWEEP_WIDE) or key in config.tree["choices"]:
        raise ConfigError(f"sweep.around takes settings that have a range, and {key} has none.")
    if (value := used.get(key, select(config.tree, key))) is ABSENT:
        raise ConfigError(f"sweep.around names {key}. {unknown_key(config.tree, key)}")
    return axis_around(key, value, declared_in(config.tree).get(key, {}).get("choices"))


def _find_supplied(preflight: Preflight, config: Config, pool: Pool, code: Path | None) -> Tree:
    """What the user's code supplies, as `pinned.used` has it. Raises if it cannot be built."""
    plan = preflight.plan
    keys = [key for key in (*plan.varied, *plan.around) if not is_under(key, "script")]
    written = plan.written_values(keys)
    undecided = [key for key in keys if written.get(key) is None]
    # Another model or optimizer than any that is swept may not suit the data at all.
    if not (undecided or any(axis.key in keys for axis in plan.group_axes)):
        return {}
    config = with_references_pinned(config).with_values(preflight.pins)
    if not plan.launcher.is_ours:
        config = config.on_backend("runner.backends.local.cpu")
    find = _run_until_fit if config.settings.script else _build
    if (used := find(preflight, config, pool, code)) is None:
        if unknown := [key for key in undecided if key in plan.around]:
            raise ConfigError(
                f"Your code did not get as far as showing its {unknown[0]}, which sweep.around "
                "needs. Try it as a single run, or type a range."
            )
        return dict.fromkeys(undecided)
    if "optimizer.lr" in used:  # Keras keeps it in 32 bits.
        used["optimizer.lr"] = float(f"{used['optimizer.lr']:.7g}")
    return used


def _build(preflight: Preflight, config: Config, pool: Pool, code: Path | None) -> Tree | None:
    pool.submit(Check(config.tree, code, is_new=True), "check", preflight.settings.trial_minutes)
    if not isinstance(done := pool.answer(), Done):
        return None
    if done.problems:
        raise (DataError if done.exit_code == DataError.exit_code else ConfigError)(*done.problems)
    return done.used


def _run_until_fit(
    preflight: Preflight, config: Config, pool: Pool, code: Path | None
) -> Tree | None:
    """Start a script as a trial that is thrown away, and pause it as soon as it trains."""
    config, provenance = config.with_values({"backend.xla": False}), observe_provenance()
    with (
        tempfile.TemporaryDirectory() as scratch,
        SweepFolder.create(Path(scratch, "sweep"), preflight.config, [], provenance) as sweep,
    ):
        with user_code.importable(code):
            user_code.snapshot([config.tree], sweep.code)
        with Folder.create(sweep.trial(0).path, config, [], provenance) as trial:
            trial.request("pause")
        pool.submit(Train(trial.path), "trial", preflight.settings.trial_minutes)
        pool.answer()
        tree, steps, signature = trial.config().tree, trial.result().steps, trial.signature_text()
    if not (steps and signature):  # It failed, or has no call of `fit` that our engine took.
        return None
    return used_in(tree) | {
        "train.batch_size": json.loads(signature)["settings"]["batch_size"],
        "train.epochs": max(1, round(steps / tree["pinned"]["steps_per_epoch"])),
    }
