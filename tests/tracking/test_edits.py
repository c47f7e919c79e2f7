"""What people change in MLflow is theirs, in a home's store and where we may only edit."""

import json
import os
import re
import shutil
import signal
from uuid import uuid4

import mlflow
import pytest
from mlflow import MlflowClient
from mlflow.entities import ViewType

from runner.store import journal
from runner.store.folder import Folder, SweepFolder
from runner.store.formats import with_checksum, without_checksum
from runner.store.home import Home
from runner.tracking.address import Address
from runner.tracking.mirror import Mirrors
from runner.tracking.own_logging import OwnLogging
from tests.conftest import unused_port
from tests.harness import TINY, Project, Run
from tests.servers import TrackingServer

pytestmark = pytest.mark.slow

NOTE, PARENT = "mlflow.note.content", "mlflow.parentRunId"
QUICK = (*TINY, "backend.xla=false", "diagnostics.pictures=false", "train.log_every=5")
SERVED = "tracking.register=served"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A finished run, one that was killed 15 steps after its checkpoint, and a sweep."""
    project = Project(tmp_path_factory.mktemp("folders"))
    project.train(*QUICK, "id=done", "tracking.tags.who=me", SERVED)
    run = project.train(*QUICK, "id=killed", "checkpoint.every=20", "train.stop_at=35")
    (run.path / "checkpoints/step-00000035.npz").unlink()
    Folder(run.path).update(status="running")
    project.sweep(*QUICK, "seed=0,1", "sweep.workers=1")
    return project.home / "digits"


@pytest.fixture(scope="module")
def guarded(postgres, tmp_path_factory):
    """The URIs of a server on PostgreSQL, for its manager and for a user who may only edit."""
    from mlflow.server.auth.client import AuthServiceClient

    folder = tmp_path_factory.mktemp("guarded")
    (folder / "auth.ini").write_text(
        "[mlflow]\ndefault_permission = EDIT\ndatabase_uri = sqlite:///auth.db\n"
        "admin_username = admin\nadmin_password = admins-password\nauth_cache_ttl_seconds = 600\n"
    )
    env = {"MLFLOW_AUTH_CONFIG_PATH": "auth.ini", "MLFLOW_FLASK_SERVER_SECRET_KEY": "any"}
    with TrackingServer(folder, postgres, "--app-name=basic-auth", env=env) as server:
        admin, editor = (
            server.uri.replace("//", f"//{n}:{n}s-password@") for n in ("admin", "editor")
        )
        AuthServiceClient(admin).create_user("editor", "editors-password")
        yield admin, editor


class Team:
    """An experiment of its own, with copies of the folders. `client` is a person in the UI."""

    def __init__(self, project, folders, admin=None, editor=None):
        self.project, self._folders, self.name = project, folders, f"e{uuid4().hex[:8]}"
        self.is_server, self.client = (
            bool(admin),
            MlflowClient(admin) if admin else project.mlflow(),
        )
        self.uri = editor or Address.from_home(Home(project.home)).uri
        self.env = {"MLFLOW_TRACKING_URI": editor} if editor else {}
        if admin:  # Whoever makes an experiment manages it.
            self.client.create_experiment(self.name)

    def add(self, id):
        """Record a copy of a folder, as a run of its own."""
        path = shutil.copytree(self._folders / id, self.project.home / self.name / id)
        top = SweepFolder(path) if id == "swept" else Folder(path)
        for file in [*path.rglob("*.json"), *path.rglob("config.yaml")]:
            self._rename(file)
        self.sync(top)
        self.experiment = self.client.get_experiment_by_name(self.name).experiment_id
        return top

    def _rename(self, file):
        stored = file.read_text()
        text = without_checksum(stored)
        renamed = re.sub(r'(name"?: "?)digits|(register"?: "?)served', rf"\1\2{self.name}", text)
        renamed = renamed.replace('"uuid": "', f'"uuid": "{self.name}')
        if renamed != text:
            file.write_text(renamed if text == stored else with_checksum(renamed))

    def __call__(self, *words, **options):
        return self.project(*words, env=self.env, **options)

    def sync(self, folder, *, revive=False):
        assert Mirrors().sync(folder, self.uri, revive=revive) is None

    def runs(self, view=ViewType.ACTIVE_ONLY):
        """Those made from this test's folders, in any experiment."""
        experiments = [each.experiment_id for each in self.client.search_experiments(ViewType.ALL)]
        return self.client.search_runs(experiments, f"params.name = '{self.name}'", view)

    def ids(self, view=ViewType.ACTIVE_ONLY):
        return {run.info.run_id for run in self.runs(view)}

    def run(self, id):
        (found,) = (run for run in self.runs() if run.data.tags.get("trialrun.id") == id)
        return found

    def versions(self):
        return self.client.search_model_versions(f"name = '{self.name}'")

    def models(self):
        return self.client.search_logged_models([self.experiment])

    def ui(self):
        """What `ui` prints."""
        ui = self.project.start("ui", "--port", unused_port())
        ui.until(lambda: "Ctrl-C" in ui.read("err"))
        return ui.signal(signal.SIGINT)


@pytest.fixture(params=["sqlite", "server"])
def team(request, tracked, folders):
    uris = request.getfixturevalue("guarded") if request.param == "server" else ()
    return Team(tracked, folders, *uris)


def forget_ids(folder):
    """As in a folder of an earlier release."""
    files = list(folder.path.rglob(".mlflow-run-*"))
    assert files
    for file in files:
        file.unlink()


def test_a_renamed_experiment_keeps_its_runs(team):
    team.add("done")
    forget_ids(team.add("swept"))
    before = team.ids()
    team.client.rename_experiment(team.experiment, f"{team.name} renamed")
    team("sync")
    if not team.is_server:  # `ui` shows only a home's own store.
        done = team.ui()
        assert f"{team.name} renamed:" in done.err
        assert done.out.count(f"/experiments/{team.experiment}/") == 2
    assert (team.ids(), len(before), len(team.versions())) == (before, 4, 1)
    assert team.client.get_experiment_by_name(team.name) is None


def test_a_run_without_its_tags_is_still_one_run(team):
    folder = team.add("done")
    (id,) = team.ids()
    for has_id in (True, False):
        for key in ("trialrun.uuid", "trialrun.id"):
            team.client.delete_tag(id, key)
        if has_id:
            assert team("show", id, "--json").json["id"] == "done"
        else:
            forget_ids(folder)
        team("sync")
        assert team.ids(ViewType.ALL) == {id}


@pytest.mark.parametrize(
    ("key", "value", "logged"),
    [
        ("train.log_every", "10", [5, 10, 15, 20, 30, 40, 50, 60]),
        ("train.steps", "25", [5, 10, 15, 20, 25]),
    ],
    ids=["log_every", "shorter"],
)
def test_a_replaced_run_hands_on_its_name_and_tags(team, key, value, logged):
    folder = team.add("killed")
    old = team.run("killed")
    team.client.update_run(id := old.info.run_id, name="promising")
    team.client.set_tag(id, "keep", "yes")
    team.client.set_tag(id, NOTE, f"Mine.\n\n{old.data.tags[NOTE]}")
    team("resume", "killed", f"{key}={value}", "train.stop_at=null", "tracking.mode=live")
    team.sync(folder)
    new, old = team.run("killed"), team.client.get_run(id)
    assert (new.info.run_name, new.data.tags["keep"]) == ("promising", "yes")
    assert (new.info.status, new.data.params[key]) == ("FINISHED", value)
    assert ("Mine." in new.data.tags[NOTE], "Replaced" in new.data.tags[NOTE]) == (True, False)
    steps = [point.step for point in team.client.get_metric_history(new.info.run_id, "train/loss")]
    assert sorted(steps) == logged
    assert (old.info.status, "Replaced by" in old.data.tags[NOTE]) == ("KILLED", True)
    if team.is_server:  # It may not be deleted, so it is folded away.
        assert old.data.tags[PARENT] == new.info.run_id
    else:
        assert old.info.lifecycle_stage == "deleted"
    assert len(team.ids(ViewType.ALL)) == 2


def test_a_deleted_trial_stays_deleted_and_a_moved_one_moved(team):
    sweep = team.add("swept")
    deleted, moved = (team.run(f"swept/{number}").info.run_id for number in (0, 1))
    team.client.delete_run(deleted)
    team.client.delete_tag(moved, PARENT)
    assert "Warning" not in team("resume", "swept", "seed=2", "tracking.mode=live").err
    team.sync(sweep, revive=True)
    ids = sorted(run.data.tags["trialrun.id"] for run in team.runs())
    assert (ids, PARENT in team.run("swept/1").data.tags) == (
        ["swept", "swept/1", "swept/2"],
        False,
    )
    team.client.restore_run(deleted)
    team.sync(sweep)
    ranks = {team.run(f"swept/{number}").data.tags["trialrun.rank"] for number in range(3)}
    assert ranks == {"1.1", "1.2", "1.3"}


def test_a_winner_keeps_its_model_until_another_has_won(team):
    sweep, mirrors = team.add("swept"), Mirrors()
    (first,), winner = team.models(), sweep.state().winner

    def run_again(new_winner):
        with sweep.held():
            sweep.begin()
            assert mirrors.sync(sweep, team.uri) is None
            assert [model.tags for model in team.models()] == [first.tags]
            sweep.update(status="finished", winner=winner.model_copy(update={"trial": new_winner}))
        assert mirrors.sync(sweep, team.uri) is None
        return [model.name for model in team.models() if "trialrun.outdated" not in model.tags]

    assert run_again(winner.trial) == [first.name]
    assert run_again(1 - winner.trial) == [f"swept-{1 - winner.trial}"]


def test_a_deleted_parent_or_experiment_is_left_be(team):
    team.add("done"), team.add("swept")
    before, parent = team.ids(), team.run("swept").info.run_id
    team.client.delete_run(parent)
    assert "1 of 2 up to date" in team("sync").err
    if team.is_server:
        assert "may not restore it" in team("sync", "swept", code=1).err
    else:
        assert parent not in team.ui().out
    assert team.ids() == before - {parent}

    team.client.delete_experiment(team.experiment)
    shutil.rmtree(team.project.home / team.name / "swept")
    assert "Warning" not in team("sync").err
    if not team.is_server:
        done = team.ui()
        assert ("/experiments/" in done.out, "Warning" in done.err) == (False, False)
    assert (team.ids(), team.ids(ViewType.ALL)) == (set(), before)


def test_tags_from_the_ui_are_kept_and_found(team):
    folder, _ = team.add("done"), team.add("killed")
    team.client.set_tag(team.run("killed").info.run_id, "keep", "yes")
    team.client.set_tag(team.run("done").info.run_id, "who", "you")
    team.sync(folder)

    def find(condition):
        return [each["id"] for each in team("runs", "--json", "--where", condition).json]

    assert (find("keep=yes"), find("tracking.tags.who=you")) == (["killed"], ["done"])
    folder.write_config(folder.config().with_values({"tracking.tags.who": "them"}))
    assert find("tags.who=them") == ["done"]
    team.sync(folder)
    assert team.run("done").data.tags["who"] == "them"


def test_a_longer_run_gets_a_new_model_and_loses_its_explanation(team):
    folder = team.add("done")
    (first,), (version,) = team.models(), team.versions()
    scores = {metric.key: metric.value for metric in first.metrics}
    assert scores["val/loss"] == folder.result().best.value
    assert (first.name, first.params["train.steps"], "test/loss" in scores) == ("done", "60", True)
    assert version.source == f"models:/{first.model_id}"
    assert json.loads(first.tags["mlflow.modelVersions"]) == [{"name": team.name, "version": "1"}]

    team.client.delete_registered_model(team.name)
    team.client.delete_logged_model_tag(first.model_id, "mlflow.modelVersions")
    os.utime(folder.path / "model.keras")  # As in a copy of the home.
    (folder.path / "explanation.json").write_text("{}")
    team.sync(folder)
    assert (len(team.models()), team.versions()) == (1, [])
    assert "[Explanation]" in team.run("done").data.tags[NOTE]

    assert "Warning" not in team("resume", "done", "train.steps=120", "tracking.mode=live").err
    run, (version,) = team.run("done"), team.versions()
    (model,) = (each for each in team.models() if "trialrun.outdated" not in each.tags)
    assert (version.source, model.params["train.steps"]) == (f"models:/{model.model_id}", "120")
    assert len(team.models()) == (2 if team.is_server else 1)
    assert run.data.params["train.steps"] == ("60" if team.is_server else "120")
    assert len(team.client.get_metric_history(run.info.run_id, "val/loss")) == len(
        Run(folder.path).curve("val/loss")
    )
    sizes = {file.path: file.file_size for file in team.client.list_artifacts(run.info.run_id)}
    assert (sizes.get("explanation.json") or 0, "[Explanation]" in run.data.tags[NOTE]) == (
        0,
        False,
    )


def test_a_model_that_the_code_registers_outlasts_the_run(team, tmp_path):
    folder = team.add("done")
    folder.write_config(folder.config().with_values({"tracking.register": None}))
    (tmp_path / "MLmodel").write_text("flavors: {}")
    own = OwnLogging(folder, journal.Journal(folder.journal, 60), lambda: 60)
    for _ in range(2):  # A resume repeats the code.
        with own.entered(), mlflow.start_run() as run:
            mlflow.log_artifact(tmp_path / "MLmodel", "net")
            client = MlflowClient()
            client.create_registered_model(team.name)
            source = f"{run.info.artifact_uri}/net"
            client.create_model_version(team.name, source, run.info.run_id, {"by": "script"})
            client.set_registered_model_alias(team.name, "champion", "1")
    for _ in range(2):
        team.sync(folder)
    version = team.client.get_model_version_by_alias(team.name, "champion")
    assert (int(version.version), version.tags, len(team.versions())) == (2, {"by": "script"}, 2)
    place = version.source.partition("/artifacts/registered/")[2]
    files = team.client.list_artifacts(version.run_id, f"registered/{place}")
    assert [file.path.rpartition("/")[2] for file in files] == ["MLmodel"]
