"""A damaged or deleted database, a broken server, and our direct writes to SQLite."""

import re
import shutil
import signal
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from runner.store.folder import Folder, SweepFolder
from runner.store.home import Home
from runner.tracking.address import Address
from runner.tracking.mirror import Mirror
from runner.tracking.runs import Runs
from runner.tracking.sqlite import SqliteRuns
from tests.harness import STORED, assert_mirrored, mlflow_runs


def test_a_damaged_trial_or_database_costs_only_itself(old_home):
    (old_home.home / "mlflow.db").write_bytes(b"SQLite format 3\0" + bytes(999))
    assert "rename it and keep it" in old_home("sync", code=1).err
    (old_home.home / "mlflow.db").unlink()
    first, second = old_home.swept().trials
    (first.path / "origin.json").write_text("{")
    refused = old_home("sync", code=1).err
    assert ("delete this trial's folder" in refused, "could not be used" in refused) == (
        True,
        False,
    )
    assert_mirrored(old_home.mlflow(), second)
    assert "too damaged" in old_home("delete", "swept", "--yes").err


def test_a_run_that_is_extended_keeps_its_model_until_it_has_a_new_one(tracked):
    shutil.copytree(STORED, tracked.home / "digits")
    mirror, run = (
        Mirror(Address.from_home(Home(tracked.home))),
        Folder(tracked.home / "digits/finished"),
    )
    experiment = mirror.sync(run).experiment
    assert len(mirror.client.search_logged_models([experiment])) == 1
    run.update(status="paused")
    mirror.sync(run)
    (old,) = mirror.client.search_logged_models([experiment])
    assert "trialrun.outdated" in old.tags
    run.update(status="finished")
    mirror.sync(run)
    (new,) = mirror.client.search_logged_models([experiment])
    assert (new.model_id != old.model_id, "trialrun.outdated" in new.tags) == (True, False)


@pytest.mark.slow
def test_a_database_deleted_under_a_running_mirror_is_built_again(project):
    words = ("model.widths=[16]", "train.steps=10000000", "backend.xla=false", "id=long")
    running = project.start(*words, "train.log_every=500", "train.eval_every=2000")
    running.until(lambda: list(project.home.glob("artifacts/*/*/artifacts/metrics.jsonl")))
    (project.home / "mlflow.db").unlink()
    running.until((project.home / "mlflow.db").exists)
    running.signal(signal.SIGTERM)
    project("sync")
    assert_mirrored(project.mlflow(), project.run("long"))


@pytest.mark.slow
def test_a_run_deleted_in_the_ui_while_it_trains_stays_deleted(tracked):
    words = ("model.widths=[16]", "train.steps=10000000", "backend.xla=false", "id=long")
    running = tracked.start(*words, "train.log_every=500", "train.eval_every=2000")
    running.until(lambda: list(tracked.home.glob("artifacts/*/*/artifacts/metrics.jsonl")))
    client = tracked.mlflow()
    client.delete_run(mlflow_runs(client)[0].info.run_id)
    assert "Warning" not in running.signal(signal.SIGTERM).err
    assert not mlflow_runs(client)


@pytest.mark.parametrize(
    ("is_silent", "expected"), [(True, "it does not answer"), (False, "it answers with error 500")]
)
@pytest.mark.slow
def test_a_broken_server_costs_a_warning(old_home, is_silent, expected):
    is_over, requests = threading.Event(), []

    class Broken(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            is_over.wait() if is_silent else self.send_error(500)

        def do_POST(self):
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Broken) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        uri = f"http://127.0.0.1:{server.server_port}"
        env = {"MLFLOW_TRACKING_URI": uri, "MLFLOW_HTTP_REQUEST_TIMEOUT": "1"}
        try:
            done = old_home("resume", "finished", "tracking.mode=live", env=env)
            counts = []
            for ref in (["finished"], []):
                requests.clear()
                old_home("sync", *ref, env=env, code=1)
                counts.append(len(requests))
        finally:
            is_over.set()
            server.shutdown()
    assert f"Warning: MLflow at {uri} could not be used: {expected}." in done.err
    assert "sync finished" in done.err
    assert counts[1] == counts[0] * (1 if is_silent else 3)  # Silence is waited for only once.


@pytest.mark.slow
def test_rows_written_straight_into_sqlite_are_those_of_mlflows_client(tmp_path):
    tables = []
    for kind in (Runs, SqliteRuns):
        home = Home(tmp_path / kind.__name__)
        shutil.copytree(STORED, home.path / "digits")
        mirror, run = Mirror(Address.from_home(home)), Folder(home.path / "digits/paused")
        assert type(mirror._runs) is SqliteRuns, "MLflow's tables have changed."
        if kind is Runs:
            mirror._runs = Runs(mirror.client)
        for folder in (run, SweepFolder(home.path / "digits/swept")):
            mirror.sync(folder)
        with run.journal.open("a") as journal:
            journal.write('{"step": 5, "time": 9, "metrics": {"val/loss": 1, "big": 1e999}}\n')
            journal.write('{"step": 99, "time": 9, "metrics": {"train/loss": null}}\n')
        run.write_config(run.config().with_values({"tracking.tags": {"mlflow.runName": "renamed"}}))
        mirror.sync(run)
        tables.append(comparable_rows(home.path))
    assert tables[0] == tables[1]
    assert all(tables[0][name] for name in ("metrics", "params", "inputs", "files"))


def comparable_rows(home):
    """Every row and artifact, with what differs by chance taken out."""
    with closing(sqlite3.connect(home / "mlflow.db")) as database:
        query = "SELECT run_uuid, value FROM tags WHERE key = 'trialrun.id'"
        names = dict(database.execute(query)) | {str(home): "HOME"}

        def plain(row):
            text = str(row)
            for id, name in names.items():
                text = text.replace(id, name)
            checksums_of_ids = (
                r"(?<=<!-- trialrun )\w{8}|(?<=trialrun.arranged', ')\d+|(?<=\.given', ')\w+"
            )
            return re.sub(rf"[0-9a-f]{{32}}|(?<=\"stamps\":).*|{checksums_of_ids}", "", text)

        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        rows = {
            table: sorted(map(plain, database.execute(f"SELECT * FROM {table}")))
            for (table,) in tables
            if table != "experiments"
        }
    return rows | {"files": sorted(map(plain, home.glob("artifacts/**/*")))}
