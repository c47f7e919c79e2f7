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
    return _link(f"experiments/{experiment}/runs", viewStateShareKey=view)


def charts(experiment: str, view: str) -> str:
    return f"{table(experiment, view)}&compareRunsMode=CHART"


def curves(run: Record, metrics: Sequence[str]) -> str:
    """Several metrics of a run in one chart."""
    keys = list(map(safe_key, metrics))
    query = {
        "runs": [run.id],
        "metric": keys[-1],
        "experiments": [run.experiment],
        "plot_metric_keys": keys,
    }
    return _link("metric", **{name: json.dumps(value) for name, value in query.items()})


def artifact(run: Record, path: str) -> str:
    return _link(f"experiments/{run.experiment}/runs/{run.id}/artifacts/{path}")


def _link(page: str, **query: str) -> str:
    return f"#/{page}?{urlencode(_LAYOUT | query, quote_via=quote)}"
