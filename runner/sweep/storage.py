"""A sweep's plan in its folder."""

import json

from runner.config.config import Config
from runner.config.dimensions import from_stored, to_stored
from runner.config.overrides import Override
from runner.config.settings import ObjectiveSettings
from runner.store.folder import PLAN, SweepFolder
from runner.store.formats import FORMAT, require_known_format
from runner.sweep.launchers import LauncherChoice
from runner.sweep.plan import Plan
from runner.sweep.space import Axis
from runner.sweep.trial_table import Ledger
from runner.utils.redaction import redact_values

_IF_ANY = ("data_pins", "earlier_folds", "references")


def write_plan(folder: SweepFolder, plan: Plan) -> None:
    stored = {
        "format": FORMAT,
        "axes": [
            vars(axis) | {"dimension": to_stored(axis.dimension)} for axis in plan.axes.values()
        ],
        # Each value under its own key, which is how the redactor knows a secret.
        "fixed": [{each.prefix + each.key: each.value} for each in plan.fixed],
        "bases": plan.bases,
        "launcher": vars(plan.launcher),
        "earlier_points": plan.earlier_points,
        "earlier_seeds": plan.earlier_seeds,
        "data_digests": plan.data_digests,
        **{name: getattr(plan, name) for name in _IF_ANY if getattr(plan, name)},
    }
    folder.write_sealed(PLAN, json.dumps(redact_values(stored), indent=2))


def read_plan(folder: SweepFolder) -> Plan:
    with folder.reading(PLAN) as text:
        stored = dict(json.loads(text))
        require_known_format(stored["format"], folder.path / PLAN)
        pinned = stored.get("references", {})
        stored["references"] = {ref: folder.after_a_move(pinned[ref]) for ref in pinned}
        axes = [
            Axis(**each | {"dimension": from_stored(each["dimension"])}) for each in stored["axes"]
        ]
        return Plan(
            axes={axis.key: axis for axis in axes},
            fixed=[
                Override(key := word.lstrip("+~"), value, word.removesuffix(key))
                for each in stored["fixed"]
                for word, value in each.items()
            ],
            bases=[Config.stored(base).tree for base in stored["bases"]],
            launcher=LauncherChoice(**stored["launcher"]),
            earlier_points=stored["earlier_points"],
            earlier_seeds=stored["earlier_seeds"],
            data_digests=stored["data_digests"],
            **{name: stored[name] for name in _IF_ANY if name in stored},
        )


def read_ledger(folder: SweepFolder) -> Ledger:
    objectives = ObjectiveSettings.model_validate(folder.config().value("objective")).all
    return Ledger(folder, read_plan(folder), objectives)
