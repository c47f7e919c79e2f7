"""A sweep's plan in its folder."""

import json

from runner.config.settings import ObjectiveSettings
from runner.files import write_text
from runner.record.folder import SweepFolder
from runner.record.formats import require_known_format
from runner.redaction import redact_values
from runner.sweep.ledger import Ledger
from runner.sweep.plan import Plan

_PLAN = "plan.json"


def write_plan(folder: SweepFolder, plan: Plan) -> None:
    write_text(folder.path / _PLAN, json.dumps(redact_values(plan.to_stored()), indent=2))


def read_plan(folder: SweepFolder) -> Plan:
    with folder.reading(_PLAN) as text:
        stored = dict(json.loads(text))
        require_known_format(stored["format"], folder.path / _PLAN)
        return Plan.from_stored(stored)


def read_ledger(folder: SweepFolder) -> Ledger:
    objectives = ObjectiveSettings.model_validate(folder.config().value("objective")).all
    return Ledger(folder, read_plan(folder), objectives)
