"""`delete` removes what it is given, and nothing that another folder or run depends on."""

import shutil

import pytest

from tests.harness import TINY, assert_mirrored, mlflow_runs

QUICK = (*TINY, "diagnostics.pictures=false")


def files_in(folder):
    return {file for file in folder.rglob("*") if file.is_file()}


def test_it_takes_no_prefix_and_follows_no_link(old_home):
    assert "finished" in old_home("delete", "finishe", "--yes", code=2).err
    (old_home.path / "best").symlink_to(old_home.run("finished").path)
    assert "is a link" in old_home("delete", "best", "--yes", code=2).err
    assert old_home.run("finished").path.exists()


@pytest.mark.slow
def test_a_backup_goes_without_the_originals_record(tracked):
    tracked.train(*TINY, "id=finished")
    tracked("sync")
    run, artifacts = tracked.run("finished"), files_in(tracked.home / "artifacts")
    shutil.copytree(tracked.home, tracked.path / "whole")
    tracked("delete", "finished", "--yes", "--home", "whole")
    for backup in ("backup", "runs/digits/finished.bak", "runs/old/finished"):
        shutil.copytree(run.path, tracked.path / backup)
        assert "stays" in tracked("delete", backup, "--yes").err
        assert not (tracked.path / backup).exists()
    assert_mirrored(tracked.mlflow(), run)
    assert files_in(tracked.home / "artifacts") == artifacts
    run.path.rename(run.path.with_name("renamed"))
    tracked("delete", "renamed", "--yes")
    assert not mlflow_runs(tracked.mlflow())


@pytest.mark.slow
def test_only_the_original_takes_its_record_off_a_server(project, server):
    alice, bob = ({"MLFLOW_TRACKING_URI": server.uri, "LOGNAME": name} for name in ("alice", "bob"))
    project(*QUICK, "id=best", env=alice)
    client = server.client()
    id = mlflow_runs(client)[0].info.run_id
    artifacts = [each.path for each in client.list_artifacts(id)]
    project("show", id, "--home", "laptop", env=alice)
    shutil.copytree(project.home, project.path / "backup")
    for home in ("laptop", "backup"):
        project("delete", "best", "--yes", "--home", home, env=alice)
    project("sync", id, "--home", "bob", env=bob)
    project("delete", "best", "--yes", "--home", "bob", env=bob)
    assert list(project.path.glob("*/digits/best")) == [project.run("best").path]
    assert assert_mirrored(client, project.run("best")).info.run_id == id
    assert [each.path for each in client.list_artifacts(id)] == artifacts
    project("sync", "best", env=alice)
    project("delete", "best", "--yes", env=alice)
    assert not mlflow_runs(client)


@pytest.mark.slow
def test_no_paused_run_is_stranded(project):
    source = project.sweep(*QUICK, "seed=0,1", "sweep.workers=1", id="source")
    paused = (*TINY, "train.stop_at=5")
    project.train(*paused, "id=student", f"distill.teacher={source.path}", "home=other")
    project.train(*paused, "id=warm", "train.init_from=source")
    project("refit", "source", "id=refitted", "train.stop_at=5")
    project.sweep(*paused, "seed=0,1", "sweep.workers=1", "train.init_from=source", id="tuning")
    refused = project("delete", "source", "--yes", code=2).err
    named = [id for id in ("student", "warm", "refitted", "tuning") if f"digits/{id}" in refused]
    assert named == ["student", "tuning"]
    project("resume", "student", "--home", "other")
    project("delete", "tuning", "--yes")
    project("delete", "source", "--yes")
    for id in ("warm", "refitted"):
        project("resume", id)
        assert project.run(id).result["status"] == "finished"
