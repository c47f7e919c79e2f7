"""MLflow's UI: links into it, from the `#` on, and saved views with useful columns and curves.

Their format is internal to MLflow's UI, so the tests open them in a browser.
"""

import json
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

from mlflow import MlflowClient

from runner.config.objective import Objective
from runner.core.status import Status
from runner.errors import DataError
from runner.store.folder import SweepFolder
from runner.store.result import Result
from runner.store.scores import Scores, main_curves, under
from runner.store.standings import Standings
from runner.tracking.description import (
    HIDDEN_TAG_PREFIX,
    PARENT_TAG,
    SCORE_TAG,
    STATUS_TAG,
    milliseconds,
    safe_key,
)
from runner.tracking.identity import find_by_id
from runner.tracking.runs import Record, Runs
from runner.utils.terminal import number

RANK_TAG = "trialrun.rank"
MEAN_TAG = "trialrun.mean"
_ARRANGED_TAG = f"{HIDDEN_TAG_PREFIX}arranged"

# Without this, the UI opens in its layout for GenAI.
_LAYOUT = {"workflowType": "machine_learning"}
_NAME, _CREATED, _DURATION = "attributes.`Run Name`", "runDateAndNestInfo", "duration"
_STATUS = f"tags.`{STATUS_TAG}`"
_MOST_SETTINGS = 8
_MOST_TEST_SCORES = 4
# In pixels. The room is what a window of 1,400 leaves between MLflow's menu and its side panel,
# less the checkboxes and the status icon.
_ROOM, _ICON, _SCORE, _LETTER, _PADDING = 675, 40, 125, 7, 30
_NARROWEST_SETTING, _WIDEST_SETTING, _WIDEST_NAME = 90, 150, 260
_NUMBER_ONLY, _WHOLE_ID = 80, 165


def table_link(experiment: str, view: str) -> str:
    """The runs table, as a saved view arranges it."""
    return _link(f"experiments/{experiment}/runs", **_LAYOUT, viewStateShareKey=view)


def charts_link(experiment: str, view: str) -> str:
    return f"{table_link(experiment, view)}&compareRunsMode=CHART"


def curves_link(run: Record, metrics: Sequence[str]) -> str:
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


def search_link(experiment: str, query: str) -> str:
    return _link(f"experiments/{experiment}/runs", searchFilter=query)


def run_link(run_id: str) -> str:
    """MLflow looks up the run's experiment."""
    return _link(f"runs/{run_id}")


def artifact_link(run: Record, path: str) -> str:
    return _link(f"experiments/{run.experiment}/runs/{run.id}/artifacts/{path}")


def _link(page: str, **query: str) -> str:
    return f"#/{page}?{urlencode(query | _LAYOUT, quote_via=quote)}"


def experiment_view(
    client: MlflowClient, experiment: str, members: Sequence[tuple[Record, Result]]
) -> str:
    """Save a view of an experiment's runs, with the settings that differ, and return its link."""
    objectives = Counter(result.objective for _, result in reversed(members))
    objective = objectives.most_common()[0][0]
    settings = _differing_settings([run.parameters for run, _ in members])
    metrics = {name: value for _, result in members for name, value in result.metrics.items()}
    tested = list(map(_metric, under("test", metrics)))[:_MOST_TEST_SCORES]
    # One metric's column would be empty for a run with another objective. The tag is its own score.
    scores = [f"tags.`{SCORE_TAG}`"] if len(objectives) > 1 else []
    score, *more = dict.fromkeys([*scores, *map(_best, objectives), *tested, _STATUS])
    view = _columns(score, settings, more, _WHOLE_ID) | _sorted_by(objective)
    # A sweep stands there with its mean, and its luckiest seed must not stand above it.
    view["searchFilter"] = f"tags.`{PARENT_TAG}` IS NULL"
    state = json.dumps(view | _charts(metrics, objective))
    # With a name it is in the Views menu, which restores it after a reload. Old servers cannot
    # read this form, so a sweep's view has none.
    named = {"name": "trialrun", "createdAt": milliseconds(time.time()), "state": state}
    _save(client, experiment, "trialrun", named)
    return table_link(experiment, "trialrun")


def arrange_trials(
    runs: Runs, parent: Record, folder: SweepFolder, on_progress: Callable[[], None]
) -> None:
    """Save the view of a sweep's trials, under its run's id. With repeats, rank the trials too."""
    state, space = folder.state(), folder.config().tree["sweep"]["space"]
    objective, metrics = state.objective, _sample_metrics(folder)
    standings = None if state.status is Status.RUNNING else Standings.read(folder)
    ranks = _ranks(standings) if standings and standings.has_repeats else {}
    settings = sorted(space, key=lambda key: key in ("seed", "data.fold"))
    curves = [_metric(name) for row in main_curves(metrics, objective.metric)[:1] for name in row]
    more = [*reversed(curves), _STATUS]
    if ranks:
        rank, mean = f"tags.`{RANK_TAG}`", f"tags.`{MEAN_TAG}`"
        view = _columns(mean, settings, [_best(objective), *more, rank], _NUMBER_ONLY)
        view |= {"orderByKey": rank, "orderByAsc": True}
    else:
        view = _columns(_best(objective), settings, more, _NUMBER_ONLY) | _sorted_by(objective)
    view |= _charts(metrics, objective) | {"searchFilter": f"tags.`{PARENT_TAG}` = '{parent.id}'"}
    stamp = str(zlib.crc32(json.dumps([view, ranks, ranks and state.updated]).encode()))
    if parent.tags.get(_ARRANGED_TAG) == stamp:
        return
    _save(runs.client, parent.experiment, parent.id, view)
    is_whole = True
    with runs.together():
        for trial, tags in ranks.items():
            if not (run := find_by_id(runs, folder.trial(trial))) or not run.is_active:
                is_whole = False  # It is ranked if it is restored.
            elif not tags.items() <= run.tags.items():
                runs.set_tags(run, tags)
            on_progress()
        if is_whole:
            runs.set_tags(parent, {_ARRANGED_TAG: stamp})


def _sample_metrics(folder: SweepFolder) -> Scores:
    """The metrics of the first trial that has a score."""
    for trial in map(folder.trial, folder.trial_numbers()):
        with suppress(DataError):
            if (result := trial.result()).best.value is not None:
                return result.metrics
    return {}


def _ranks(standings: Standings) -> dict[int, dict[str, str]]:
    """Each trial's tags. They are not metrics, since more seeds change them.

    A rank of 02.1 is the best trial of the second config. MLflow sorts tags as text.
    """
    configs, tags = standings.configs, {}
    digits = len(str(len(configs))), len(str(max(len(config.trials) for config in configs)))
    for rank, config in enumerate(configs, 1):
        spread = "" if config.spread is None else f" ± {number(config.spread, 2)}"
        for place, trial in enumerate(config.trials, 1):
            tags[trial] = {
                RANK_TAG: f"{rank:0{digits[0]}}.{place:0{digits[1]}}",
                MEAN_TAG: number(config.mean) + spread,
            }
    return tags


def _differing_settings(parameters: Sequence[Mapping[str, str]]) -> list[str]:
    """The settings that differ, most varied first. One that some runs lack shows by its group."""
    values = defaultdict(set)
    for settings in parameters:
        for key, value in settings.items():
            values[key].add(value)
    differing = (key for key in values if len(values[key]) > 1 and not key.endswith("_target_"))
    return sorted(differing, key=lambda key: (-len(values[key]), key))


def _metric(name: str) -> str:
    return f"metrics.`{safe_key(name)}`"


def _best(objective: Objective) -> str:
    return _metric(f"best/{objective.metric}")


def _sorted_by(objective: Objective) -> dict[str, Any]:
    return {"orderByKey": _best(objective), "orderByAsc": objective.mode == "min"}


def _columns(
    score: str, settings: Sequence[str], more: Sequence[str], narrowest_name: int
) -> dict[str, Any]:
    """The score and the settings get the room that is seen without scrolling. `more` follows."""
    wanted = {
        f"params.`{safe_key(key)}`": min(_WIDEST_SETTING, _PADDING + _LETTER * max(len(key), 6))
        for key in settings[:_MOST_SETTINGS]
    }
    share = min(1, (_ROOM - _SCORE - narrowest_name) / max(1, sum(wanted.values())))
    widths = {key: max(_NARROWEST_SETTING, int(share * width)) for key, width in wanted.items()}
    spare = _ROOM - _SCORE - sum(widths.values())
    name = max(narrowest_name, min(_WIDEST_NAME, spare - _SCORE))
    selected = [score, *widths, *more, "attributes.`Models`"]
    return {
        "selectedColumns": selected,
        "columnOrder": [_NAME, _CREATED, *selected, _DURATION],
        "columnWidths": {_NAME: name, _CREATED: _ICON, score: _SCORE} | widths,
    }


def _charts(metrics: Scores, objective: Objective) -> dict[str, Any]:
    """A first section of charts. MLflow adds its own for the other metrics."""
    section = {"uuid": "curves", "name": "Training and validation", "columns": 2, "cardHeight": 300}
    charts = []
    for row in main_curves(metrics, objective.metric):
        # On a linear scale, a loss's first steps flatten the rest, where overfitting shows.
        is_log = all(name.endswith("loss") and (metrics[name] or 0) > 0 for name in row)
        charts += [
            {
                "uuid": f"curve-{safe_key(name)}",
                "type": "LINE",
                "metricKey": safe_key(name),
                "metricSectionId": section["uuid"],
                "xAxisKey": "step",
                "scaleType": "log" if is_log else "linear",
                "lineSmoothness": 0,
                "displayPoints": False,
            }
            for name in row
        ]
    return {
        "compareRunCharts": charts,
        "compareRunSections": [section | {"display": True, "isReordered": True}],
        "isAccordionReordered": True,
    }


def _save(client: MlflowClient, experiment: str, key: str, view: dict[str, Any]) -> None:
    client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{key}", json.dumps(view))
