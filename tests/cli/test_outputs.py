"""No output replaces a command's inputs, the training data or a run's own files."""

import os
from pathlib import Path

import pytest

from runner.artifacts.outputs import require_harmless
from runner.errors import ConfigError
from runner.store.folder import Folder
from tests.workloads import write_data

TABLE = "size,kind\n" + "".join(f"{row % 17}.5,{'ab'[row % 17 > 8]}\n" for row in range(80))
ON_THE_TABLE = ("data=csv", "data.target=kind", "model.widths=[4]", "train.steps=2")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def desk(shared_project):
    for name in ("store/linked.csv", "parts/one.csv", "in/jan.csv", "test.csv"):
        shared_project.write(name, TABLE.replace(".5", f".{len(name)}"))
    (shared_project.path / "parts/two.csv").symlink_to("../store/linked.csv")
    (shared_project.path / "alias").symlink_to("parts")
    shared_project.train(*ON_THE_TABLE, "data.path=parts", "data.test_path=test.csv", "id=a")
    shared_project.write("runs/mlflow.db", "")
    return shared_project


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("parts/one.csv", "is trained from"),
        ("alias/one.csv", "is trained from"),
        ("in/new/../../test.csv", "is trained from"),
        ("store/linked.csv", "is trained from"),
        ("parts/three.csv", "would join the run's training data"),
        ("in/jan.csv", "overwrite the input"),
        ("runs/parts/a/config.yaml", "files of the run"),
        ("runs/parts/a/saved_model/saved_model.pb", "files of the run"),
        ("runs/mlflow.db", "MLflow store"),
    ],
)
def test_what_no_output_may_replace(desk, output, reason):
    with pytest.raises(ConfigError, match=reason):
        require_harmless([desk.path / output], [Folder(desk.run("a").path), desk.path / "in"])


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ConfigError, match="a pipe"):
        require_harmless([tmp_path / "pipe"], [])


def test_the_table_that_a_users_function_reads_is_training_data(old_home, monkeypatch):
    run = Folder(old_home.run("finished").path)
    run.write_config(run.config().with_values({"data._target_": "mine.load"}))
    old_home.write(run.code / "mine.py", "def load(): return open('people.csv')")
    old_home.write("people.csv", TABLE)
    monkeypatch.chdir(old_home.path)
    with pytest.raises(ConfigError, match="is trained from"):
        require_harmless([Path("people.csv")], [run])


def test_predict_replaces_only_an_ordinary_file(desk):
    for output in ("test.csv", "in/jan.csv"):
        before = (desk.path / output).read_bytes()
        desk("predict", "a", "in", "--output", output, code=2)
        assert (desk.path / output).read_bytes() == before
    earlier = desk.write("out.csv", "earlier")
    desk("predict", "a", "in", "--output", "out.csv")
    assert earlier.read_text().startswith("prediction,")


@pytest.mark.slow
def test_export_spares_the_data_and_the_run(desk):
    before = contents(desk.path)
    desk("export", "a", "--format", "litert", "--output", "test.csv", code=2)
    desk("export", "a", "--output", "runs/parts/a/model.keras", code=2)
    assert contents(desk.path) == before


@pytest.mark.slow
def test_compare_and_explain_obey_the_same_rule(desk):
    before = contents(desk.path)
    desk("compare", "a", "a", "--no-interval", "--output", "alias/one.csv", code=2)
    assert contents(desk.path) == before
    mine = desk.write("plots/importance.png", "mine")
    assert "--force" in desk("explain", "a", "--repeats=1", "--output", "plots", code=2).err
    assert contents(mine.parent) == {mine: b"mine"}


def test_an_export_over_the_data_is_refused_before_training(desk):
    export = ("train.export_to=test.csv", "train.export_format=litert")
    assert "trained from" in desk(*ON_THE_TABLE, "data.path=test.csv", *export, code=2).err
    assert not (desk.home / "test").exists()


@pytest.mark.slow
def test_a_second_saved_model_keeps_the_other_files_in_its_folder(desk):
    desk("export", "a", "--output", "serve")
    names = ("NOTES.md", "labels/all.csv", "assets.extra/tf_serving_warmup_requests")
    mine = [desk.write(f"serve/{name}", "mine") for name in names]
    desk.write("serve/saved_model.pb", "stale")
    files = contents(desk.path / "serve").keys()
    desk("export", "a", "--output", "serve")
    assert contents(desk.path / "serve").keys() == files
    assert {file.read_text() for file in mine} == {"mine"}
    assert desk("predict", "serve", "in").out.startswith("prediction,")
    assert "trained from" in desk("predict", "serve", "in", "--output", "test.csv", code=2).err


@pytest.mark.slow
def test_predicted_masks_never_replace_true_ones_and_replace_others_only_by_force(project):
    write_data(project.path)
    small = ("train.epochs=null", "train.steps=1", "train.batch_size=2", "data.size=16")
    project.train("experiment=segmentation", "data.path=cells", *small, "id=a")
    before, predict = contents(project.path / "cells"), ("predict", "a", "cells/images", "--output")
    assert "trained from" in project(*predict, "cells/masks/", "--force", code=2).err
    assert contents(project.path / "cells") == before
    last = project.write(f"cells/predicted/{max(os.listdir(project.path / 'cells/images'))}", "old")
    assert "--force" in project(*predict, "cells/predicted", code=2).err
    assert contents(last.parent) == {last: b"old"}
    project(*predict, "cells/predicted", "--force")
    assert [png[:4] for png in contents(last.parent).values()] == [b"\x89PNG"] * 14


@pytest.mark.parametrize("name", ["nets.py", "conf/experiment/mine.yaml", "tour.ipynb"])
def test_no_output_replaces_code_or_settings(project, name):
    with pytest.raises(ConfigError, match="code or of settings"):
        require_harmless([project.write(name, "# mine")], [])


@pytest.mark.slow
@pytest.mark.parametrize(("format", "name"), [("keras", "mlp.keras"), ("archive", "*.tar.gz")])
def test_an_export_under_its_default_name_replaces_only_that_runs_own(desk, format, name):
    desk.train(*ON_THE_TABLE, "data.path=parts", "data.test_path=test.csv", "id=b", "seed=1")
    for _ in range(2):
        desk("export", "a", "--format", format)
    (file,) = desk.path.glob(name)
    for content in (file.read_bytes(), b"mine"):
        file.write_bytes(content)
        assert "--output" in desk("export", "b", "--format", format, code=2).err
        assert file.read_bytes() == content
