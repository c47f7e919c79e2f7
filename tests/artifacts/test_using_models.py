"""evaluate, predict, export, trialrun.load and the logged model, all on the same raw input."""

import base64
import io
import shutil
import sys
import zipfile

import mlflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import trialrun
from runner.store.folder import folder_at
from runner.tracking import model_code
from runner.tracking.model import Models
from runner.tracking.runs import Record, Runs
from tests.harness import ROOT, Project, mlflow_runs, slow_except
from tests.samples import BRIEFLY, FRUITS, ON_FRUIT, fruit, write_images
from tests.served import serving

COLUMNS = ["prediction", *(f"prob_{each}" for each in FRUITS)]
NEW = fruit(12, seed=1)


@pytest.fixture(scope="module")
def orchard(shared_project, empty_database):
    """A project whose run `fruit` has a layer of its own, and is registered as `sorter`."""
    project = shared_project
    project.home.mkdir()
    shutil.copy(empty_database, project.home)
    project.write(
        "orchard_nets.py",
        """
        import keras

        class Gain(keras.Layer):
            def build(self, shape):
                self.gain = self.add_weight(shape[-1:], "ones", name="gain")

            def call(self, inputs):
                return inputs * self.gain

        def squashed(inputs):
            return keras.ops.tanh(inputs)

        def net(spec):
            hidden = keras.layers.Dense(8, squashed)
            return keras.Sequential([Gain(), hidden, keras.layers.Dense(spec.outputs, "softmax")])
        """,
    )
    fruit().to_csv(project.path / "fruit.csv", index=False)
    NEW.to_csv(project.path / "new.csv", index=False)
    project.train(
        *(*ON_FRUIT, *BRIEFLY, "id=fruit", "model=custom", "model._target_=orchard_nets.net"),
        *("tracking.mode=live", "tracking.register=sorter", "train.export_to=out/fruit.tar.gz"),
    )
    (project.path / "orchard_nets.py").unlink()
    return project


@pytest.fixture(scope="module")
def expected(orchard):
    return pd.read_csv(io.StringIO(orchard("predict", "fruit", "new.csv").out))


def assert_agree(found, expected):
    assert list(found.columns) == list(expected.columns)
    assert list(found["prediction"]) == list(expected["prediction"])
    assert np.allclose(found.filter(like="prob_"), expected.filter(like="prob_"), atol=1e-5)


def test_predict_keeps_the_order_and_reads_a_table_however_it_was_saved(orchard, expected):
    assert list(expected.columns) == COLUMNS
    assert list(expected["prediction"]) == list(NEW["fruit"])
    assert np.allclose(expected[COLUMNS[1:]].sum(axis=1), 1)
    other = NEW.drop(columns=["fruit", "grams"]).iloc[::-1, ::-1].rename(columns=str.title)
    other.to_csv(orchard.path / "excel.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    done = orchard("predict", "fruit", "excel.csv", "--keep", "lot", "--output", "out/p.csv")
    assert (done.out, done.err) == ("", "")
    found = pd.read_csv(orchard.path / "out/p.csv")[::-1]
    assert list(found.pop("Lot")) == list(NEW["lot"])
    assert_agree(found, expected)


def test_a_bad_row_leaves_no_answer_and_an_odd_one_is_warned_of(orchard):
    orchard.write("odd.csv", "farm,picked,width,sugar\nOst,2024-02-01,,\nSüd,2024-02-01,700,9\n")
    done = orchard("predict", "out/fruit.tar.gz", "odd.csv")
    warned = " ".join(done.err.split())
    assert "line 2, column farm: Ost was not seen" in warned
    assert "line 2, column width: the value is missing" in warned
    assert "line 3, column width: 700.0 is far outside" in warned
    assert ("sugar" in warned, done.out.count("\n")) == (False, 3)
    orchard.write("bad.csv", "farm,picked,width,sugar\nSüd,2024-02-01,5,9\nSüd,2024-02-01,x,9\n")
    done = orchard("predict", "out/fruit.tar.gz", "bad.csv", code=3)
    assert (done.out, "line 3, column width" in done.err) == ("", True)


def test_evaluate_repeats_the_runs_scores_and_takes_other_data(orchard):
    metrics = orchard.run("fruit").result["metrics"]
    found = orchard("evaluate", "fruit", "--json").json
    assert (found["split"], found["examples"]) == ("test", 18)
    assert found["metrics"] == pytest.approx({name: metrics[name] for name in found["metrics"]})
    # Without its first class, which must not renumber the others, and with one label wrong.
    other = NEW[NEW["fruit"] != "apple"].copy()
    other.iloc[0, -1] = "pêche"
    other.to_csv(orchard.path / "other.csv", index=False)
    shown = orchard("evaluate", "out/fruit.tar.gz", "--data", "other.csv").out.split()
    assert (shown[:2], shown[-2:]) == (["examples", "8"], ["test/accuracy", "0.875"])


def test_evaluate_reads_other_data_in_the_stated_format(orchard):
    with pd.ExcelWriter(orchard.path / "book.xlsx", engine="openpyxl") as writer:
        NEW.to_excel(writer, sheet_name="all", index=False)
        NEW[:5].to_excel(writer, sheet_name="few", index=False)
    found = orchard("evaluate", "fruit", "--data", "book.xlsx", "--sheet", "few", "--json").json
    assert found["examples"] == 5
    assert "only for --data" in orchard("evaluate", "fruit", "--sheet", "few", code=2).err


def test_load_gives_the_same_from_python(orchard, expected):
    model = trialrun.load("fruit", home=orchard.home)
    found = model.predict(NEW.set_index("lot"))
    assert (list(found.index), model.classes) == (list(NEW["lot"]), list(FRUITS))
    assert_agree(found, expected)
    assert model.evaluate("val")["loss"] == pytest.approx(
        orchard.run("fruit").result["best"]["value"]
    )
    earlier = trialrun.load("fruit@last", home=orchard.home)
    assert earlier.evaluate(data=orchard.path / "new.csv")["accuracy"] == 1
    with pytest.raises(trialrun.DataError, match="lacks width"):
        model.predict(NEW.drop(columns="width"))
    with pytest.raises(trialrun.ConfigError, match="no weights of step 7"):
        trialrun.load("fruit@7", home=orchard.home)


@pytest.mark.parametrize("name", slow_except(["served", "fruit.tflite"], "served"))
def test_a_float_export_is_scored_and_agrees(orchard, expected, name):
    done = orchard("export", "fruit", "--output", name, "--json").json
    assert (done["metric"], done["latency_ms"] > 0) == ("val/loss", True)
    assert done["before"] == pytest.approx(orchard.run("fruit").result["best"]["value"], abs=1e-6)
    assert done["after"] == pytest.approx(done["before"], abs=1e-5)
    assert_agree(trialrun.load(orchard.path / name).predict(NEW), expected)
    if name == "served":
        days = (pd.to_datetime(NEW["picked"]) - pd.Timestamp(0)).dt.days.astype(float)
        columns = {"farm": tf.constant(list(NEW["farm"]))}
        columns |= {each: tf.constant(NEW[each]) for each in ("sugar", "width")}
        saved = tf.saved_model.load(orchard.path / name)
        raw = saved.raw(columns | {"picked": tf.constant(days)})
        assert np.allclose(raw["probabilities"], expected[COLUMNS[1:]], atol=1e-5)


def test_a_keras_export_with_the_users_code_is_scored_but_never_run_from_the_file(orchard):
    done = orchard("export", "fruit", "--output", "own.keras", "--json").json
    assert done["after"] == done["before"] > 0
    with pytest.raises(trialrun.WeightsError, match="loading runs no code"):
        trialrun.load(orchard.path / "own.keras")


def test_the_archive_made_at_the_end_is_all_that_a_colleague_needs(orchard, expected, project):
    shutil.copy(orchard.path / "out/fruit.tar.gz", project.path)
    done = project("predict", "fruit.tar.gz", orchard.path / "new.csv")
    assert_agree(pd.read_csv(io.StringIO(done.out)), expected)


@pytest.mark.slow
def test_the_registered_model_takes_raw_rows_where_the_users_code_is_absent(
    orchard, expected, tmp_path
):
    (version,) = orchard.mlflow().search_model_versions("name = 'sorter'")
    assert version.run_id == mlflow_runs(orchard.mlflow(), id="fruit")[0].info.run_id
    assert not (orchard.path / "mlflow.db").exists()
    assert_agree(orchard.load_version(version).predict(NEW), expected)
    with serving(orchard, "models:/sorter/1", tmp_path) as ask:
        assert_agree(ask(NEW.to_csv(index=False), "text/csv"), expected)
        for key in ("dataframe_records", "inputs", "instances"):
            body = f'{{"{key}": {NEW.to_json(orient="records")}}}'
            assert_agree(ask(body, "application/json"), expected)
        one_row = f'{{"inputs": {NEW.iloc[3].to_json()}}}'
        assert_agree(ask(one_row, "application/json"), expected[3:4])


@pytest.fixture(scope="module")
def colours(tmp_path_factory, empty_database):
    """A project with a sweep `swept` on images, whose best model is registered as `colours`."""
    project = Project(tmp_path_factory.mktemp("colours"))
    project.home.mkdir()
    shutil.copy(empty_database, project.home)
    write_images(project.path / "photos")
    project.sweep(
        *("data=image_folder", "data.path=photos", "data.flip=both", "name=digits", *BRIEFLY[1:3]),
        *("data.folds=2", "train.batch_size=8"),
        *("model.widths=[]", "optimizer.lr=1e-5,0.02", "data.fold=0,1", "sweep.workers=1"),
        *("tracking.mode=live", "tracking.register=colours"),
    )
    yield project
    project.close()


@pytest.mark.slow
def test_a_sweep_registers_its_best_model_once_and_that_takes_images(colours):
    colours("sync")
    (version,) = colours.mlflow().search_model_versions("name = 'colours'")
    winner = colours.swept().state["winner"]
    assert winner["settings"] == {"optimizer.lr": 0.02}  # The folds are repeats.
    (best,) = mlflow_runs(colours.mlflow(), id=f"swept/{winner['trial']}")
    assert version.run_id == best.info.run_id

    expected = pd.read_csv(io.StringIO(colours("predict", "swept", "photos").out))
    files = [colours.path / each for each in expected.pop("file")]
    assert [each.stem for each in files[:12]] == list(map(str, range(12)))
    assert list(expected["prediction"]) == [each.parent.name for each in files]
    model = colours.load_version(version)
    contents = [each.read_bytes() for each in files]
    pixels = np.stack([Image.open(each) for each in files])
    in_base64 = pd.DataFrame({"image": [base64.b64encode(each).decode() for each in contents]})
    for raw in (contents, in_base64, pixels, pixels.tolist(), pixels / 255):
        assert_agree(model.predict(raw), expected)
    with pytest.raises(Exception, match="Give pixels as uint8"):
        model.predict(pixels.astype(int) + 200)
    with pytest.raises(Exception, match=r"not an image|base64"):
        model.predict([str(files[0])])


@pytest.mark.slow
def test_a_keras_export_loads_in_plain_keras_and_scores_other_images(colours):
    done = colours("export", "swept", "--format", "keras")
    assert [line.split()[0] for line in done.out.splitlines()] == [
        *("mlp.keras", "size", "latency", "score")
    ]
    file, photos = colours.path / "mlp.keras", write_images(colours.path / "larger", 3, side=20)
    assert tf.keras.models.load_model(file).output_shape == (None, 2)
    model = trialrun.load(file)
    assert_agree(model.predict(photos), trialrun.load("swept", home=colours.home).predict(photos))
    assert model.evaluate(data=photos)["accuracy"] == 1
    refused = colours("export", "swept", "--format", "saved_model", "--output", "photos", code=2)
    assert "is not a SavedModel" in refused.err


@pytest.mark.slow
def test_a_file_that_names_foreign_code_is_scored_only_on_trust(colours, project, monkeypatch):
    monkeypatch.chdir(project.path)
    project.write("foreign.py", "open('imported', 'w').close()")
    with (
        zipfile.ZipFile(colours.swept().trials[1].path / "model.keras") as original,
        zipfile.ZipFile("theirs.keras", "w") as changed,
    ):
        for name in original.namelist():
            ours = b"runner.data.image_folder.image_folder"
            changed.writestr(name, original.read(name).replace(ours, b"foreign.source"))
    with pytest.raises(trialrun.ConfigError, match=r"foreign\.source.*--trust"):
        trialrun.load("theirs.keras").evaluate()
    assert not (project.path / "imported").exists()
    with pytest.raises(trialrun.ConfigError, match="cannot be imported"):
        trialrun.load("theirs.keras", trust=True).evaluate()
    assert (project.path / "imported").exists()


def test_logged_models_with_different_serving_code_each_run_their_own(tracked, monkeypatch):
    client, folder = tracked.mlflow(), folder_at(ROOT / "tests/fixtures/release-2/digits/finished")
    experiment = client.create_experiment("versions", (tracked.path / "artifacts").as_uri())
    monkeypatch.setattr(sys, "path", [*sys.path])  # Loading a model adds to it.

    def log_and_load():
        run = client.create_run(experiment)
        Models(Runs(client)).log(Record.of(run), folder, 0)
        (output,) = client.get_run(run.info.run_id).outputs.model_outputs
        return mlflow.pyfunc.load_model(client.get_logged_model(output.model_id).artifact_location)

    first, same = log_and_load(), log_and_load()
    edited = shutil.copytree(ROOT / "runner", tracked.path / "edited")
    with (edited / "serving/pyfunc.py").open("a") as source:
        source.write("_Served.predict = lambda self, data, params=None: -self.network(data)\n")
    monkeypatch.setattr(model_code, "_ROOT", edited)
    second = log_and_load()

    images = np.ones((2, 8, 8, 1), np.float32)
    assert first.predict(images).any()
    assert np.array_equal(second.predict(images), -first.predict(images))
    assert first.loader_module == same.loader_module
