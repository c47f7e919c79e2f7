"""Continuing a sweep whose machine was lost. The plan is the local one: see `run/takeover.py`."""

from collections.abc import Sequence

from runner.config.config import Config
from runner.errors import ConfigError, DataError
from runner.run.takeover import Fetched, Takeover, continued
from runner.store.folder import PLAN, Folder, SweepFolder
from runner.sweep.plan import Plan
from runner.sweep.preflight import Preflight
from runner.sweep.trial_folders import require_room_to_go_on
from runner.sweep.trial_table import TrialTable


def fetch_sweep(
    takeover: Takeover, preflight: Preflight, sources: Sequence[Config]
) -> Fetched | None:
    """An unfinished sweep of this plan with its trials, if the server has one."""
    if (fetched := takeover.fetch(preflight.config, sources)) is None:
        return None
    sweep, plan = SweepFolder(fetched.folder.path), preflight.plan
    try:
        continued(fetched.folder, preflight.config)
        sweep.write_config(preflight.config)
        (sweep.path / PLAN).unlink(missing_ok=True)
        for number in sweep.trial_numbers():
            trial, ref = sweep.trial(number), f"{preflight.config.settings.id}/{number}"
            trial.write_config(continued(trial, _config_of(trial, plan), ref))
        require_room_to_go_on(TrialTable(sweep, plan, preflight.config.settings.objective.all))
    except (ConfigError, DataError) as error:
        takeover.pass_over(fetched.run_id, error)
        return None
    return fetched


def _config_of(trial: Folder, plan: Plan) -> Config:
    """A trial's config by the local plan. A swept value may name code, so it must be the plan's."""
    place, repeat = trial.provenance().place, plan.repeat_of(trial.config())
    if place is None or repeat not in plan.repeats:
        raise ConfigError("it has trials with other seeds or folds")
    for key, value in place.point.items():
        is_baseline = (key, value) in (plan.baseline or {}).items()
        if not (is_baseline or (key in plan.axes and value in plan.axes[key].dimension)):
            raise ConfigError(f"it has a trial with another {key}")
    return plan.trial_config(plan.completed(place.point), repeat)
