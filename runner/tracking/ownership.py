"""Telling trialrun's rows from other people's, and updating ours after a home has moved.

Any store, even a home's own, may hold other people's experiments, runs and models.
"""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from runner.store import migrate
from runner.tracking.description import HIDDEN_TAG_PREFIX, ID_TAG
from runner.tracking.mlflow_internals import artifact_repository
from runner.tracking.sqlite import BUSY_SECONDS

OWNER_TAG = "trialrun.owned"
"""Marks the experiments and logged models that trialrun creates."""

_OUR_RUNS = f"SELECT run_uuid FROM tags WHERE key IN ('{ID_TAG}', '{HIDDEN_TAG_PREFIX}id')"
_OUR_EXPERIMENTS = f"""
    SELECT experiment_id, artifact_location FROM experiments JOIN experiment_tags
    USING (experiment_id) WHERE key = '{OWNER_TAG}' AND artifact_location LIKE 'file:%/artifacts/%'
"""


def is_our_model(tags: Mapping[str, str], location: str, tracking_uri: str | None = None) -> bool:
    """Whether trialrun logged a model. Anyone can log one of their own to one of our runs."""
    if OWNER_TAG in tags:
        return True
    code = artifact_repository(location, tracking_uri).list_artifacts("code")
    return migrate.is_our_untagged_model(entry.path for entry in code)


def follow_move(file: Path, artifacts: str) -> None:
    """MLflow stores absolute paths to artifacts. Point those that we wrote at their new place."""
    with closing(sqlite3.connect(file, timeout=BUSY_SECONDS)) as database, database:
        migrate.tag_experiments(database, OWNER_TAG)
        old_roots = set()
        for id, location in database.execute(_OUR_EXPERIMENTS).fetchall():
            root, _, name = location.rpartition("/")
            if root != artifacts and root.endswith("/artifacts"):
                old_roots.add(root)
                database.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?",
                    [f"{artifacts}/{name}", id],
                )
        for root in old_roots:
            old, new = f"{root}/", f"{artifacts}/"
            runs = database.execute(
                "SELECT artifact_uri FROM runs "
                f"WHERE instr(artifact_uri, ?) = 1 AND run_uuid IN ({_OUR_RUNS})",
                [old],
            ).fetchall()
            for (location,) in runs:
                _move_versions(database, location, new + location.removeprefix(old))
            database.execute(
                "UPDATE runs SET artifact_uri = :new || substr(artifact_uri, length(:old) + 1) "
                f"WHERE instr(artifact_uri, :old) = 1 AND run_uuid IN ({_OUR_RUNS})",
                {"old": old, "new": new},
            )
            _move_models(database, old, new)


def _move_models(database: sqlite3.Connection, old: str, new: str) -> None:
    models = database.execute(
        "SELECT model_id, artifact_location FROM logged_models "
        f"WHERE instr(artifact_location, ?) = 1 AND source_run_id IN ({_OUR_RUNS})",
        [old],
    ).fetchall()
    for id, location in models:
        query = "SELECT tag_key, tag_value FROM logged_model_tags WHERE model_id = ?"
        tags, moved = dict(database.execute(query, [id])), new + location.removeprefix(old)
        if is_our_model(tags, moved):
            database.execute(
                "UPDATE logged_models SET artifact_location = ? WHERE model_id = ?", [moved, id]
            )
            _move_versions(database, location, moved)


def _move_versions(database: sqlite3.Connection, old: str, new: str) -> None:
    """Whoever registered these files of ours, and whatever their name is now."""
    database.execute(
        "UPDATE model_versions SET storage_location = replace(storage_location, :old, :new), "
        "source = replace(source, :old, :new) WHERE instr(storage_location, :old) = 1",
        {"old": old, "new": new},
    )
