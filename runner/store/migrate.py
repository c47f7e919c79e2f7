"""Turning whatever a release stored into today's form, as it is read.

No other module knows that there was an earlier release. The stored files are left as they are.

A config or a plan of format 1 has `pinned.rules: 2` or, if it is older still, no rules. A signature
has formats of its own, of which 1 to 3 likewise come with rules or without.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from runner.config.problems import defaults
from runner.config.settings import Pinned
from runner.config.stored import shipped_option
from runner.config.tree import ABSENT, Tree, assign, is_under, merge
from runner.core.source import SPLITS, Source
from runner.errors import ConfigError, DataError, ReasonCode
from runner.serving import signature as signatures
from runner.serving.signature import Json, Signature
from runner.usercode.user_code import is_ours
from runner.utils.digests import digest_of
from runner.utils.files import is_disk_full

_MOVED = {
    "runner.tasks.forecast.Forecast": "runner.workloads.forecasts.task.Forecast",
    "runner.tasks.go.PolicyAndValue": "runner.workloads.go.task.PolicyAndValue",
    "runner.tasks.next_byte.NextByte": "runner.workloads.bytes.task.NextByte",
    "runner.tasks.q_learning.QLearning": "runner.workloads.q_learning.task.QLearning",
    "runner.sweep.pool.Pool": "runner.workers.pool.Pool",
}
# The groups whose options have gained settings. Every such setting's default changes nothing.
_GROWN = ("data", "task", "backend")
_TASK_OF = {"class": "classification", "value": "regression", "labels": "multilabel"}
_TABLE = "runner.data.csv.csv"
_IN_TABLES = (_TABLE, "runner.data.series.series")
_OF_ONE_HOT_ROWS = "one-hot:"
_OF_A_SAMPLE = "sample:"
_CURSOR_TAG = "mlflow.trialrun.sync"
_ONCE_SHOWN = ("sync", "renamed", "overrides", "command", "host", "weights_sha256", "version")
# Ours have a kind, a folder with their name where MLflow would use their id, and our run first.
_UNTAGGED_EXPERIMENTS = """
    SELECT experiment_id FROM experiments AS e JOIN experiment_tags USING (experiment_id)
    WHERE key = 'mlflow.experimentKind' AND artifact_location LIKE 'file:%/artifacts/%'
    AND (artifact_location NOT LIKE '%/' || experiment_id OR name = experiment_id)
    AND experiment_id NOT IN (SELECT experiment_id FROM experiment_tags WHERE key = ?)
    AND (SELECT run_uuid FROM runs WHERE experiment_id = e.experiment_id ORDER BY rowid LIMIT 1)
        IN (SELECT run_uuid FROM tags WHERE key IN ('trialrun.uuid', 'trialrun.id'))
"""


def config(stored: Tree, signature_text: Callable[[], str | None]) -> Tree:
    """A config's tree. The run's signature is read only if the config alone does not suffice."""
    tree = _with_new_settings(with_moved_names(stored))
    if tree.pop("format", 1) > 1:
        return tree
    pinned = tree["pinned"] = dict(tree["pinned"])
    for name in ("graph_inputs", "rules"):
        pinned.pop(name, None)
    if "lanes" in pinned or "libraries" in pinned:
        pinned["batch_shards"] = pinned.pop("lanes", 1)
    has_rules, data = _has_rules(stored.get("pinned", {})), tree["data"]
    if "data_digest" in pinned:
        pinned["data_digest"] = _digest(pinned["data_digest"], data, pinned.get("data"), has_rules)
    if _is_users(data):
        pinned["data"] = _data_pins(data, pinned.get("data"), has_rules)
        pinned["earlier_defaults"] = {}
    elif data["_target_"] in _IN_TABLES and "data_digest" in pinned:
        pinned["data"] = _table_pins(json.loads(signature_text() or "{}"))
    if not has_rules:
        pinned["earlier_defaults"] = _earlier_defaults(tree, json.loads(signature_text() or "{}"))
    if _draws_splits(data):
        pinned["earlier_defaults"] = pinned.get("earlier_defaults", {}) | {
            "data.split_by": "random"
        }
    if "steps_per_epoch" in pinned or "sweep" in tree:
        pinned["corrected"] = "it began under a release whose arithmetic has been corrected"
    return tree


def plan(stored: Json, signature_texts: Callable[[], Iterator[str]]) -> Json:
    """A sweep's plan. The signatures are those of its trials."""

    def signature_text() -> str | None:
        return next(signature_texts(), None)

    moved: Json = with_moved_names(stored)
    bases = [config(base | {"format": stored["format"]}, signature_text) for base in moved["bases"]]
    has_rules, digests, pins = _has_rules(stored["bases"][0].get("pinned", {})), {}, {}
    for key, digest in stored["data_digests"].items():
        new_key, data = _data_key(key, bases)
        own = stored.get("data_pins", {}).get(key)
        if stored["format"] == 1:
            trials = map(json.loads, signature_texts() if data["_target_"] in _IN_TABLES else ())
            alike = (one for one in trials if one.get("settings", {}).get("data_digest") == digest)
            own = next(map(_table_pins, alike), own)
            digest, own = _digest(digest, data, own, has_rules), _data_pins(data, own, has_rules)
        digests[new_key] = digest
        if own:
            pins[new_key] = own
    bases = [assign(base, "pinned.corrected", ABSENT) for base in bases]
    return moved | {"bases": bases, "data_digests": digests, "data_pins": pins}


def result(stored: Json) -> Json:
    """The result of a run or a sweep. One that has no `reason_code` gets it from its words."""
    if "reason_code" in stored:
        return stored
    reason, code = stored.get("reason", ""), None
    if reason.startswith(("The data has changed", "The data can no longer be read")):
        code = ReasonCode.DATA_CHANGED
    elif reason.startswith(("it waits to be promoted", "it was behind the other trials, and")):
        code = ReasonCode.NOT_PROMOTED
    elif is_disk_full(reason):
        code = ReasonCode.DISK_FULL
    return stored | {"reason_code": code}


def mlflow_tags(stored: dict[str, str]) -> dict[str, str]:
    """An MLflow run's tags. Bookkeeping once lacked `mlflow.`, and the cursor listed the files."""
    tags = dict(stored)
    if "trialrun.sync" in stored:
        shown = [f"trialrun.{name}" for name in (*_ONCE_SHOWN, *Pinned.model_fields)]
        for key in stored:
            if is_under(key, *shown):
                tags.setdefault(f"mlflow.{key}", tags.pop(key))
    cursor = json.loads(tags.get(_CURSOR_TAG, "{}"))
    if "files" in cursor:
        stamps = cursor.pop("files")
        whole = {part: False for part in ("last", "best") if f"checkpoints/{part}.npz" in stamps}
        tags.setdefault("mlflow.trialrun.files", json.dumps({"stamps": stamps, "is_spare": whole}))
        tags[_CURSOR_TAG] = json.dumps(cursor)
    return tags


def tag_experiments(database: sqlite3.Connection, tag: str) -> None:
    """Tag the experiments that trialrun made in a home's store before it tagged its own."""
    for (id,) in database.execute(_UNTAGGED_EXPERIMENTS, [tag]).fetchall():
        insert = "INSERT INTO experiment_tags (key, value, experiment_id) VALUES (?, 'true', ?)"
        database.execute(insert, [tag, id])


def is_our_untagged_model(code: Iterable[str]) -> bool:
    """Whether trialrun logged a model before it tagged its own, by the paths in its `code/`."""
    return "code/trialrun_model" in code


def signature(text: str | bytes, origin: object) -> Signature:
    """One that names no encoder or decoder gets those of its kinds, as a new one does."""
    try:
        return Signature(**_signature(json.loads(text), origin))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DataError(
            f"The {signatures.NAME} of {origin} is damaged: {error}. Restore it."
        ) from error


def with_moved_names(stored: Any) -> Any:
    """Anything stored, with each `_target_` that has moved under its present name."""
    if isinstance(stored, dict):
        return {key: with_moved_names(value) for key, value in stored.items()}
    if isinstance(stored, list):
        return list(map(with_moved_names, stored))
    return _MOVED.get(stored, stored) if isinstance(stored, str) else stored


def is_same_data(stored_digest: str | None, source: Source) -> bool:
    """Whether the source has the examples of that digest, whichever release took it."""
    if stored_digest is None or stored_digest.startswith(_OF_A_SAMPLE):
        return True
    if not stored_digest.startswith(_OF_ONE_HOT_ROWS):
        return stored_digest == source.digest
    table: Any = source
    rows = [table.rows[split] for split in SPLITS]
    examples = table.fetch(np.arange(sum(map(len, rows))))
    digest = digest_of(*examples.values(), *rows, np.array(source.spec.classes))
    return stored_digest == _OF_ONE_HOT_ROWS + digest


def _has_rules(section: Tree) -> bool:
    return bool(section.get("rules", 1) > 1)


def _with_new_settings(tree: Tree) -> Tree:
    known = defaults() if "sweep" in tree else assign(defaults(), "sweep", ABSENT)
    tree = merge(known | {"choices": {}, "pinned": {}}, tree)
    if "learner" not in tree:
        plain = {"learner": shipped_option("learner", "plain")}
        tree = assign(tree, "choices.learner", "plain") | plain
    return tree | {group: _grown(group, tree["choices"], tree[group]) for group in _GROWN}


def _grown(group: str, choices: Tree, section: Tree) -> Tree:
    shipped = shipped_option(group, str(choices.get(group)))
    is_that_option = shipped and shipped["_target_"] in (section.get("_target_"), "???")
    return shipped | section if is_that_option else section


def _data_key(key: str, bases: list[Tree]) -> tuple[str, Tree]:
    """A plan's `data_key` as it is spelt today, and the `data` section that comes first in it."""
    holder = nested = [with_moved_names(json.loads(key))]
    while isinstance(nested[0], list):
        nested = nested[0]
    for base in bases:
        nested[0] = _grown("data", base["choices"], nested[0])
    return json.dumps(holder[0], sort_keys=True), nested[0]


def _is_users(data: Tree) -> bool:
    """Whether the data is a user's arrays or pipeline."""
    return not is_ours(data["_target_"]) or data["_target_"] == "runner.data.npz.npz"


def _draws_splits(data: Tree) -> bool:
    """Those splits went by `data.group` or `data.time`, and never by a look at the examples."""
    return "split_seed" in data or _is_users(data)


def _digest(digest: str | None, data: Tree, pins: Json | None, has_rules: bool) -> str | None:
    """With a mark, if today's digest of the same data is another."""
    if digest and "why_live" in (pins or {}):  # It was of draws that are no longer made.
        return _OF_A_SAMPLE + digest
    is_one_hot = not has_rules and data["_target_"] == _TABLE
    return _OF_ONE_HOT_ROWS + digest if digest and is_one_hot else digest


def _data_pins(data: Tree, pins: Json | None, has_rules: bool) -> Json | None:
    """Of a user's data, every split that was not given was drawn, and always at random."""
    if not _is_users(data):
        return pins
    pins = assign(pins or {}, "float64", ABSENT)
    if not (has_rules or is_ours(data["_target_"])):  # Every pipeline was read once.
        pins = {"live": False, "batch_size": None}
    return pins | {"may_draw": ["val", "test"], "windows": False}


def _table_pins(stored_signature: Json) -> Json | None:
    """How its table was read, since today's guesses would find codes, markers and strays in it."""
    if "columns" not in (encoding := stored_signature.get("encoding", {})):
        return None
    pins = {
        "columns": {one["name"]: one["kind"] for one in encoding["columns"]},
        "target": stored_signature["spec"]["target"],
    }
    if "frequency" in encoding:
        pins["frequency"] = encoding["frequency"]
    targets = stored_signature["settings"]["data"]["target"]
    return pins | {"schema": encoding.get("schema") or _implied_schema(encoding, targets)}


def _earlier_defaults(tree: Tree, stored_signature: Json) -> Tree:
    """Without rules, what a run's weights and held-out examples depend on, in today's settings."""
    encoding, target = stored_signature.get("encoding", {}), stored_signature.get("spec", {})
    found: Tree = {}
    if is_ours(tree["model"]["_target_"]):
        return found
    # A user's model was given scaled pixels, and whatever it was compiled with was not used.
    if encoding.get("kind") == "images" or encoding.get("scale") == 255:
        found["data.scale"] = True
    found["pinned.given"] = ["optimizer", "train.batch_size"]
    if tree["choices"].get("task") == "auto" and target.get("target") in _TASK_OF:
        task = shipped_option("task", _TASK_OF[target["target"]])
        given = {key: value for key, value in tree["task"].items() if key in task and value}
        found["task"] = task | given | {"_target_": task["_target_"]}
    return found


def _signature(stored: Json, origin: object) -> Json:
    if (version := stored.get("format", 1)) > signatures.FORMAT:
        raise ConfigError(f"{origin} was written by a newer trialrun. Upgrade trialrun.")
    if version == signatures.FORMAT:
        return stored
    settings = with_moved_names(stored.get("settings", {}))
    encoding = dict(stored.get("encoding", {"kind": "tensors"}))
    if "views" in encoding:
        encoding["views"] = [_signature(view, origin) for view in encoding["views"]]
    if data := settings.get("data"):
        pins, has_rules = settings.get("data_pins"), _has_rules(settings)
        settings["data_digest"] = _digest(settings.get("data_digest"), data, pins, has_rules)
        settings["data_pins"] = _data_pins(data, pins, has_rules)
        if _draws_splits(data):
            data["split_by"] = "random"
        if data["_target_"] in _IN_TABLES:
            settings["data_pins"] = _table_pins(stored)
        if encoding["kind"] == "table" and not has_rules:
            encoding["schema"] = _implied_schema(encoding, data["target"])
    if encoding["kind"] == "bytes":
        encoding.setdefault("any_length", True)
    settings.pop("rules", None)
    for name in ("rules", "target_is_text"):
        encoding.pop(name, None)
    return stored | {"format": signatures.FORMAT, "encoding": encoding, "settings": settings}


def _implied_schema(encoding: Json, targets: str | list[str]) -> list[Json]:
    """Without rules, a table had no schema, and its decimal mark was stored only if stated."""
    reading = encoding["reading"]
    formats = {
        "number": {
            "decimal": reading["decimal"] or ".",
            "has_known_mark": bool(reading["decimal"]),
        },
        "date": {"day_first": reading["day_first"]},
    }
    schema = [
        {"name": column["name"], "kind": column["kind"], "keep": column["categories"]}
        | formats.get(column["kind"], {})
        for column in encoding["columns"]
    ]
    names = targets if isinstance(targets, list) else [targets]
    if encoding["target_is_text"]:
        schema += [{"name": name, "kind": "category"} for name in names]
    return schema
