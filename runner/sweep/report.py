"""`report.html`: one file, with no script and nothing to fetch."""

import base64
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from runner.core.status import Status
from runner.store.result import Result
from runner.sweep import charts, leaderboard
from runner.sweep.importance import importances
from runner.sweep.ranking import verdict
from runner.sweep.space import label_of
from runner.sweep.trial_table import Ledger
from runner.utils.plots import house_style, rendered
from runner.utils.redaction import redact

_MOST_ROWS = 200


def report(ledger: Ledger, result: Result, summary: dict[str, str]) -> str:
    template: jinja2.Template = jinja2.Template(
        Path(__file__).with_suffix(".html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: (
            redact(value) if isinstance(value, str) and not value.startswith("data:") else value
        ),
    )
    has_scores = any(trial.scores[0] is not None for trial in ledger.trials)
    troubled = [each for each in ledger.trials if each.status in (Status.FAILED, Status.DIVERGED)]
    with house_style():
        return template.render(
            result=result,
            summary=summary,
            verdict=verdict(ledger),
            headings=leaderboard.headings(ledger),
            rows=[leaderboard.cells(ledger, row) for row in leaderboard.rows(ledger, _MOST_ROWS)],
            configs=len(ledger.candidates),
            curves=_image(charts.curves(ledger)) if has_scores else None,
            settings=list(map(_image, charts.against_settings(ledger))),
            pareto=list(map(_image, charts.pareto(ledger))),
            importances=importances(ledger),
            troubled=[
                (each, label_of(each.candidate.point | each.repeat.settings)) for each in troubled
            ],
        )


def _image(figure: Figure) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(rendered(figure, 'svg')).decode()}"
