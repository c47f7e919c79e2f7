"""Links into MLflow's UI, from the `#` on."""

import json
from collections.abc import Sequence
from urllib.parse import quote, urlencode

from runner.tracking.description import safe_key
from runner.tracking.runs import Record

# Without this, the UI opens in its layout for GenAI.
_LAYOUT = {"workflowType": "machine_learning"}


def table(experiment: str, view: str) -> str:
    """The runs table, as a saved view arranges it."""
    return _link(f"experiments/{experiment}/runs", **_LAYOUT, viewStateShareKey=view)


def charts(experiment: str, view: str) -> str:
    return f"{table(experiment, view)}&compareRunsMode=CHART"


def curves(run: Record, metrics: Sequence[str]) -> str:
    """Several metrics of a run in one chart."""
    keys = list(map(safe_key, metrics))
    query = {
        "runs": [run.id],  # The page finds this only if it comes first.
        "metric": keys[-1],
        "experiments": [run.experiment],
        "plot_metric_keys": keys,
    }
    as_json = {name: json.dumps(value) for name, value in query.items()}
    return _link("metric", **as_json, x_axis="step")


def run_page(experiment: str, run_id: str) -> str:
    return _link(f"experiments/{experiment}/runs/{run_id}")


def artifact(run: Record, path: str) -> str:
    return _link(f"experiments/{run.experiment}/runs/{run.id}/artifacts/{path}")


def _link(page: str, **query: str) -> str:
    return f"#/{page}?{urlencode(query | _LAYOUT, quote_via=quote)}"
