"""The user's own MLflow and `tf.summary` calls, on a run's folder."""

import json
import os
import sys

import keras
import mlflow
import numpy as np
import pytest
import tensorflow as tf
from mlflow import log_metric

from runner.config.compose import Composer
from runner.config.config import single_run
from runner.errors import ConfigError
from runner.store import journal
from runner.store.folder import Folder
from runner.store.journal import Journal
from runner.store.logged import Logged
from runner.store.provenance import observe_provenance
from runner.tracking.mirror import Mirrors
from runner.tracking.own_logging import OwnLogging
from tests.harness import Run, mlflow_runs


class Pruned(BaseException):
    pass


@pytest.fixture
def folder(tracked, monkeypatch):
    monkeypatch.chdir(tracked.path)
    config = single_run(Composer(None), ["id=own", "name=own"])
    with Folder.create(tracked.home / "own" / "own", config, [], observe_provenance()) as folder:
        yield folder


def start(folder, checkpoint=0, step=lambda: 0, **options):
    log = Journal(folder.journal, checkpoint)
    return OwnLogging(folder, log, step, **options), log


def curves(folder):
    return Run(folder.path).curves


def test_values_and_files_reach_the_runs_record_and_no_other_store(folder, tracked):
    environment, finders = dict(os.environ), list(sys.meta_path)
    with start(folder)[0].entered():
        mlflow.set_tracking_uri("sqlite:///mine.db")
        mlflow.set_experiment("mine")
        with mlflow.start_run(run_name="folds", tags={"team": "a"}) as parent:
            mlflow.log_params({"seed": 7, "window": 12, "api_key": "sk-4f9a8b7c6d5e4f3a2b1c"})
            mlflow.log_text("password = 'hunter2hunter2'", "notes/how.txt")
            mlflow.log_dict({"a": 1}, "config.yaml")
            for fold in range(2):
                with mlflow.start_run(run_name=f"fold {fold}", nested=True):
                    mlflow.log_param("fold", fold)
                    mlflow.log_text(str(fold), "fold.txt")
                    for epoch in range(2):
                        mlflow.log_metrics({"val_loss": fold + epoch / 2}, step=10 * epoch)
            for value in (3, 3, 1):
                log_metric("score", value)
        assert mlflow.get_run(parent.info.run_id).data.params["seed"] == "7"
        assert list(mlflow.search_runs(filter_string="params.fold = '1'")["metrics.val_loss"]) == [
            1.5
        ]
    assert (dict(os.environ), sys.meta_path) == (environment, finders)
    assert not mlflow.is_tracking_uri_set()
    assert os.listdir(tracked.path) == ["runs"]
    assert curves(folder) == {
        "val/loss": [(0, 0), (10, 0.5), (11, 1), (21, 1.5)],
        "score": [(0, 3), (1, 3), (2, 1)],
    }

    assert Mirrors().sync(folder) is None
    (run,) = mlflow_runs(client := tracked.mlflow(), id="own")
    wanted = {"seed": "0", "logged.seed": "7", "window": "12", "fold": "0", "fold.2": "1"}
    assert wanted.items() <= run.data.params.items()
    assert "sk-4f" not in run.data.params["api_key"] + (folder.path / "logged.json").read_text()
    assert {"team": "a", "run_name": "folds"}.items() <= run.data.tags.items()

    def read(name):
        with open(client.download_artifacts(run.info.run_id, name)) as file:
            return file.read()

    assert "password" in read("notes/how.txt")
    assert "hunter2" not in read("notes/how.txt")
    assert (read("run_2/fold.txt"), read("run_3/fold.txt")) == ("0", "1")
    assert (read("logged/config.yaml"), "optimizer" in read("config.yaml")) == ("a: 1\n", True)


def test_a_stage_keeps_its_names_and_a_replay_repeats_no_line(folder):
    def script(checkpoint, seconds):
        own, log = start(folder, checkpoint, step=lambda: 40)
        with own.entered():
            log_metric("loading", seconds)
            log_metric("rows", 100)
            with own.in_stage(["train/loss", "val/loss"]):
                if not checkpoint:
                    log.append(40, {"train/loss": 0.5, "val/loss": 0.25})
                    mlflow.log_metrics({"loss": 9, "val_loss": 9, "val_f1": 0.75}, step=0)
                    log.append(40, {"val/f1": 0.75})
            log_metric("val_loss", 0.25, step=1)
            log_metric("val_loss", 0.3)
            log_metric("loss", 0.4)
            for row in range(2):
                mlflow.log_table({"row": [row]}, "rows.json")
        return log.latest

    latest = script(0, seconds=2)
    first, lines = curves(folder), folder.journal.read_bytes()
    assert first == {
        "loading": [(0, 2)],
        "rows": [(0, 100)],
        "loss": [(0, 0.4)],
        "train/loss": [(40, 0.5)],
        "val/loss": [(40, 0.25)],
        "val/f1": [(40, 0.75)],
        "script/val_loss": [(0, 0.3)],
    }
    assert (script(40, seconds=2), folder.journal.read_bytes()) == (latest, lines)
    assert script(40, seconds=3) == latest | {"loading": 3}
    assert curves(folder) == first | {"loading": [(0, 3)]}
    assert json.loads((folder.path / "logged/rows.json").read_text())["data"] == [[0], [1]]


def test_summaries_are_recorded_by_their_writers_folder_and_still_written(folder, tracked):
    def prune(step, metrics):
        if step == 2:
            raise Pruned

    def script():
        train, val = (tf.summary.create_file_writer(f"logs/{one}") for one in ("train", "val"))

        @tf.function
        def train_step(step):
            with train.as_default(), tf.summary.record_if(step != 1):
                tf.summary.scalar("loss", 2 * step, step)

        tf.summary.scalar("without_a_writer", 1, 0)
        for step in range(5):
            train_step(tf.constant(step, tf.int64))
            with val.as_default(step):
                tf.summary.scalar("loss", step + 0.5)
            val.flush()

    with pytest.raises(Pruned), start(folder, on_metrics=prune)[0].entered():
        script()
    assert curves(folder) == {"train/loss": [(0, 0), (2, 4)], "val/loss": [(0, 0.5), (1, 1.5)]}
    (events,) = tracked.path.glob("logs/val/*")
    assert sum(b"loss" in one.numpy() for one in tf.data.TFRecordDataset(str(events))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("flavor", ["keras", "tensorflow"])
def test_autolog_and_logged_models_can_be_read_back(folder, flavor):
    library, x = getattr(mlflow, flavor), np.ones((8, 3), "float32")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with start(folder)[0].entered():
        (mlflow if flavor == "tensorflow" else library).autolog()
        board = keras.callbacks.TensorBoard("logs")
        history = model.fit(x, x[:, :1], epochs=2, verbose=0, callbacks=[board])
        run = mlflow.last_active_run()
        assert run.data.metrics["loss"] == history.history["loss"][-1]
        with mlflow.start_run():
            info = library.log_model(
                model, name="net", pip_requirements=[], registered_model_name="net"
            )
        for uri in (
            *(f"runs:/{run.info.run_id}/model", f"runs:/{info.run_id}/net"),
            *(info.model_uri, "models:/net/1"),
        ):
            np.testing.assert_array_equal(library.load_model(uri)(x), model(x))
    assert "fit" not in vars(keras.Model)
    assert not list(journal.read(folder.journal))
    assert Logged.read(folder).parameters["epochs"] == ["2"]
    (version,) = Logged.read(folder).versions
    models = {file.parent for file in folder.path.rglob("MLmodel")}
    assert models == {folder.path / "logged" / place for place in ("net", version.place)}


def test_a_private_name_that_mlflow_has_dropped_is_named(folder, monkeypatch):
    monkeypatch.delattr("mlflow.store.tracking.file_store.FileStore._set_run_tag")
    with pytest.raises(ConfigError, match=r"needs .*_set_run_tag"), start(folder)[0].entered():
        pass
