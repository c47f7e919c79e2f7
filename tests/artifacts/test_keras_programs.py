"""Models as people write them for `fit`: stored, scored, exported and served."""

import io
import json
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import trialrun
from runner.errors import ConfigError, DataError, WeightsError
from tests.artifacts.test_using_models import serving
from tests.harness import slow_except

PROGRAMS = """
import os

import keras
import numpy as np
import tensorflow as tf
from keras import layers

WORDS = "card fee lost café late stolen wrong pin".split()


def _texts(count=96):
    rng = np.random.default_rng(0)
    return np.array([" ".join(rng.choice(WORDS, 3)) for _ in range(count)])


def _splits(x, y=None):
    def part(rows):
        picked = keras.tree.map_structure(lambda array: array[rows], (x,) if y is None else (x, y))
        return picked[0] if y is None else picked

    return {"train": part(slice(64)), "val": part(slice(64, 80)), "test": part(slice(80, 96))}


def texts():
    return _splits(_texts(), np.char.count(_texts(), "card").clip(0, 1))


def tickets():
    rng = np.random.default_rng(1)
    x = {
        "title": _texts(),
        "tokens": rng.integers(1, 9, (96, 4)),
        "age": rng.random((96, 1), "float32"),
    }
    return _splits(x, {"team": x["tokens"][:, 0] % 3, "hours": 2 * x["age"]})


def numbers():
    x = np.random.default_rng(2).random((96, 4), "float32")
    return _splits(x, (x[:, 0] > 0.5).astype(int))


def pairs():
    a, b = np.random.default_rng(3).random((2, 96, 4), "float32")
    return _splits((a, b), ((a[:, 0] > b[:, 0]).astype(int), (a - b)[:, :2]))


def photos():
    pixels = np.random.default_rng(5).integers(0, 256, (96, 4, 4, 1), "uint8")
    return _splits({"photo": pixels, "title": _texts()}, np.arange(96) % 2)


def uncompiled():
    x = {
        "photo": keras.Input((4, 4, 1), name="photo"),
        "title": keras.Input((), dtype="string", name="title"),
    }
    both = layers.Concatenate()([layers.Flatten()(x["photo"]), _bag(x["title"])])
    return keras.Model(x, layers.Dense(2, "softmax")(both))


def points():
    return _splits(np.random.default_rng(4).random((96, 4), "float32"))


def _bag(text, **options):
    # Another process may put the words in another order, as it would the items of a set.
    words = WORDS[::-1] if os.environ.get("BACKWARDS") else WORDS
    vectorize = layers.TextVectorization(name="words", **options)
    if not options:
        vectorize.set_vocabulary(words)
    embedded = layers.Embedding(10, 4, mask_zero=True, name="table")(vectorize(text))
    return layers.GlobalAveragePooling1D()(embedded)


def _classifier(inputs, features):
    model = keras.Model(inputs, layers.Dense(2, "softmax", name="head")(features))
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["acc"])
    return model


def reader():
    text = keras.Input((), dtype="string")
    return _classifier(text, _bag(text))


def reader_of_a_file():
    text = keras.Input((), dtype="string")
    return _classifier(text, _bag(text, vocabulary="vocab.txt"))


def router():
    x = {
        "title": keras.Input((), dtype="string", name="title"),
        "tokens": keras.Input((None,), dtype="int64", name="tokens"),
        "age": keras.Input((1,), name="age"),
    }
    tokens = layers.GlobalAveragePooling1D()(layers.Embedding(9, 4)(x["tokens"]))
    both = layers.Concatenate()([_bag(x["title"]), tokens, x["age"]])
    team = layers.Dense(3, kernel_regularizer="l2")(both)
    model = keras.Model(x, {"team": team, "hours": layers.Dense(1)(both)})
    losses = {"team": keras.losses.SparseCategoricalCrossentropy(from_logits=True), "hours": "mae"}
    model.compile("adam", losses, loss_weights={"team": 1, "hours": 0.5}, metrics={"team": ["acc"]})
    return model


def features():
    space = keras.utils.FeatureSpace({"title": "string_categorical", "age": "float_normalized"})
    x = tickets()["train"][0]
    space.adapt(tf.data.Dataset.from_tensor_slices({key: x[key] for key in ("title", "age")}))
    return _classifier(space.get_inputs(), space.get_encoded_features())


def feature_rows():
    return {
        split: ({"title": x["title"], "age": x["age"][:, 0]}, y["team"] % 2)
        for split, (x, y) in tickets().items()
    }


def twins():
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    tower = layers.Dense(4)
    gap = layers.Subtract()([tower(left), tower(right)])
    outputs = [layers.Dense(1, "sigmoid", name="wins")(gap), layers.Dense(2, name="gap")(gap)]
    model = keras.Model([left, right], outputs)
    model.compile("adam", ["binary_crossentropy", lambda y, p: keras.ops.abs(y - p)])
    return model


def with_lambda():
    x = keras.Input((4,))
    return _classifier(x, layers.Lambda(lambda t: tf.math.l2_normalize(t, 1))(x))


def tied():
    x, shared = keras.Input((4,)), layers.Dense(4, "relu")
    return _classifier(x, shared(keras.Sequential([keras.Input((4,)), shared])(x)))


class Block(keras.Layer):
    def __init__(self, width):
        super().__init__()
        self.dense = layers.Dense(width)

    def call(self, x):
        return self.dense(x)


def with_block():
    x = keras.Input((4,))
    return _classifier(x, Block(3)(x))


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input((4,)), layers.Dense(2)])
        self.decoder = keras.Sequential([layers.Dense(4)])
        self.tracker = keras.metrics.Mean(name="loss")

    def error(self, x):
        return keras.ops.mean((self.decoder(self.encoder(x)) - x) ** 2)

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = self.error(x)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}

    def test_step(self, x):
        self.tracker.update_state(self.error(x))
        return {"loss": self.tracker.result()}


def without_call():
    model = Autoencoder()
    model.compile("adam")
    return model
"""
TICKETS = {
    "title": ["card lost", "café, late", "007"],
    "tokens": [[1, 2, 3], [4], [5, 6, 7]],
    "age": [0.25, 0.5, 1],
}
TEXTS = ["card lost", "café fee", "unheard of"]
ROWS = np.random.default_rng(9).random((3, 4), "float32")


@pytest.fixture(scope="module")
def desk(shared_project):
    shared_project.write("programs.py", PROGRAMS)
    return shared_project


def train(project, model, data, *words, id=None, **options):
    """The run of that id, which is trained only once."""
    if not (run := project.run(id or model)).path.exists():
        own = (f"model._target_=programs.{model}", f"data._target_=programs.{data}")
        usual = ("train.steps=8", "train.batch_size=16", f"id={id or model}")
        run = project.train("model=custom", "data=custom", *own, *usual, *words, **options)
    return run


def recorded(run):
    metrics = run.result["metrics"].items()
    return {name.removeprefix("test/"): value for name, value in metrics if name[:5] == "test/"}


def by_keras(run, inputs):
    model = keras.models.load_model(run.path / "model.keras")
    return keras.tree.map_structure(np.asarray, model(inputs))


@pytest.fixture(scope="module")
def router(desk, empty_database):
    desk.home.mkdir(exist_ok=True)
    shutil.copy(empty_database, desk.home)
    return train(desk, "router", "tickets", "tracking.mode=live", "tracking.register=router")


def test_named_inputs_of_any_length_give_named_outputs(router):
    found = trialrun.load(router.path).predict(TICKETS)
    assert set(found) == {"team", "team_prob_0", "team_prob_1", "team_prob_2", "hours"}
    for index, row in found.iterrows():
        one = {name: tf.constant([values[index]]) for name, values in TICKETS.items()}
        outputs = by_keras(router, one | {"age": tf.cast(one["age"], "float32")[:, None]})
        probs = keras.ops.softmax(outputs["team"][0])
        assert row.filter(like="prob").tolist() == pytest.approx(probs.numpy(), abs=1e-6)
        assert row["team"] == str(np.argmax(probs))
        assert row["hours"] == pytest.approx(outputs["hours"][0, 0], abs=1e-6)


def test_every_form_of_named_input_gives_the_same(router, tmp_path):
    model, frame = trialrun.load(router.path), pd.DataFrame(TICKETS).assign(id=list("abc"))
    expected = model.predict(TICKETS)
    frame.to_csv(tmp_path / "new.csv", index=False)
    frame.to_parquet(tmp_path / "new.parquet")
    frame.to_json(tmp_path / "new.jsonl", orient="records", lines=True)
    for given in (frame, frame.to_dict("records"), *tmp_path.iterdir()):
        found = model.predict(given, keep="id")
        assert found.pop("id").tolist() == list("abc")
        pd.testing.assert_frame_equal(found, expected)
    np.savez(tmp_path / "new.npz", **{name: values[::2] for name, values in TICKETS.items()})
    assert model.predict(tmp_path / "new.npz").values.tolist() == expected[::2].values.tolist()
    one = model.predict({name: values[1] for name, values in TICKETS.items()})
    assert one.values.tolist() == expected[1:2].values.tolist()


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"title": ["a"], "tokens": [[1]]}, "lacks age"),
        (TICKETS | {"age": [1, 2]}, "age has 2"),
        (TICKETS | {"age": [1, "old", 2]}, "'old' in example 2"),
        (TICKETS | {"age": [1, np.nan, 2]}, "NaN"),
        (TICKETS | {"tokens": [[1.5], [2], [3]]}, "1.5 is not one"),
        (TICKETS | {"age": np.ones((3, 2))}, r"shape \(1,\)"),
        (TEXTS, "by name"),
    ],
)
def test_input_that_would_be_misread_is_refused(router, given, complaint):
    with pytest.raises(DataError, match=complaint):
        trialrun.load(router.path).predict(given)


@pytest.mark.slow
def test_a_named_input_is_scaled_as_in_training(desk):
    run = train(desk, "uncompiled", "photos")
    pixels = np.random.default_rng(8).integers(0, 256, (3, 4, 4, 1), "uint8")
    model = trialrun.load(run.path)
    found = model.predict({"photo": pixels, "title": TEXTS}).filter(like="prob")
    expected = by_keras(run, {"photo": tf.constant(pixels / 255), "title": tf.constant(TEXTS)})
    assert found.to_numpy() == pytest.approx(expected, abs=1e-6)
    assert model.evaluate() == pytest.approx(recorded(run), rel=1e-5)


def test_a_stored_model_has_no_optimizer_state(router):
    with zipfile.ZipFile(router.path / "model.keras") as archive:
        assert not json.loads(archive.read("config.json")).get("compile_config")
        names = []
        h5py.File(io.BytesIO(archive.read("model.weights.h5"))).visit(names.append)
    assert [name for name in names if "layers/" in name and "vars/" in name]
    assert not [name for name in names if "optimizer/vars/" in name]


SCORED = [
    ("router", "tickets"),
    ("twins", "pairs"),
    ("tied", "numbers"),
    ("without_call", "points"),
]


@pytest.mark.parametrize("program", slow_except(SCORED, SCORED[0]), ids=str)
def test_evaluate_gives_what_the_run_recorded(desk, router, program):
    run = train(desk, *program)
    assert "loss" in recorded(run)
    assert trialrun.load(run.path).evaluate() == pytest.approx(recorded(run), rel=1e-5)


@pytest.mark.slow
def test_a_served_model_takes_named_inputs_in_every_form(desk, router, tmp_path):
    frame = pd.DataFrame(TICKETS | {"title": TEXTS})
    expected = trialrun.load(router.path).predict(frame)
    even = frame[::2]
    requests = [
        ({"inputs": even.to_dict("list")}, expected[::2]),
        ({"instances": even.to_dict("records")}, expected[::2]),
        ({"inputs": frame.to_dict("records")[0]}, expected[:1]),
        ({"dataframe_split": frame.to_dict("split", index=False)}, expected),
        (frame.to_csv(index=False), expected),
    ]
    with serving(desk, "models:/router/latest", tmp_path) as ask:
        for body, wanted in requests:
            is_csv = isinstance(body, str)
            kind = "text/csv" if is_csv else "application/json"
            found = ask(body if is_csv else json.dumps(body), kind)
            pd.testing.assert_frame_equal(
                found, wanted.reset_index(drop=True), check_dtype=False, atol=1e-6
            )


def test_the_logged_model_takes_named_inputs(desk, router):
    (version,) = desk.mlflow().search_model_versions("name = 'router'")
    found = desk.load_version(version).predict(pd.DataFrame(TICKETS))
    pd.testing.assert_frame_equal(found, trialrun.load(router.path).predict(TICKETS), atol=1e-6)


INPUTS = {
    "router": ("tickets", TICKETS),
    "features": ("feature_rows", {"title": ["card fee lost", "new"], "age": [0.1, 0.9]}),
    "twins": ("pairs", (ROWS, ROWS[::-1])),
    "with_block": ("numbers", ROWS),
    "with_lambda": ("numbers", ROWS),
    "tied": ("numbers", ROWS),
}
EXPORTS = [
    *(("router", format) for format in ("keras", "saved_model", "archive")),
    *(("features", format) for format in ("keras", "saved_model")),
    *(("twins", format) for format in ("saved_model", "litert", "litert_int8")),
    ("with_lambda", "archive"),
    ("tied", "archive"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format"), EXPORTS)
def test_an_export_predicts_as_its_run_does(desk, router, tmp_path, name, format):
    data, given = INPUTS[name]
    run = train(desk, name, data)
    done = desk("export", name, "--format", format, "--output", str(tmp_path), "--json")
    tolerance = 0.05 if format == "litert_int8" else 1e-5
    assert done.json["after"] == pytest.approx(done.json["before"], abs=tolerance)
    found, expected = (
        trialrun.load(ref).predict(given).select_dtypes("number")
        for ref in (desk.path / done.json["output"], run.path)
    )
    pd.testing.assert_frame_equal(found, expected, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data", "format", "other"),
    [
        ("with_lambda", "numbers", "keras", "archive"),
        ("tied", "numbers", "keras", "archive"),
        ("router", "tickets", "litert", "saved_model"),
        ("without_call", "points", "saved_model", "archive"),
    ],
)
def test_a_refused_export_names_a_format_that_works(
    desk, router, tmp_path, name, data, format, other
):
    train(desk, name, data)
    export = ("export", name, "--output", str(tmp_path), "--format")
    (line,) = desk(*export, format, code=2).err.strip().splitlines()
    assert f"--format {other}" in line
    desk(*export, other)


@pytest.mark.slow
def test_a_layer_that_takes_no_keywords_exports_as_keras(desk):
    train(desk, "with_block", "numbers")
    done = desk("export", "with_block", "--output", "block.keras", "--json").json
    assert done["after"] == pytest.approx(done["before"])


@pytest.mark.slow
def test_the_header_says_that_keras_cannot_hold_a_model(desk):
    own = ("model._target_=programs.tied", "data._target_=programs.numbers", "train.batch_size=16")
    done = desk("model=custom", "data=custom", *own, "debug=quick")
    assert "weights and a SavedModel" in done.err


@pytest.mark.slow
def test_stored_models_work_without_their_code(desk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def with_and_without_code(name, data):
        copy = shutil.copytree(train(desk, name, data).path, tmp_path / name)
        shutil.rmtree(copy / "code")
        return trialrun.load(desk.run(name).path), copy

    model, copy = with_and_without_code("with_block", "numbers")
    found = trialrun.load(copy).predict(ROWS).filter(like="prob")
    assert found.to_numpy() == pytest.approx(model.network(ROWS).numpy(), abs=1e-6)

    model, copy = with_and_without_code("without_call", "points")
    bare = trialrun.load(copy)
    assert type(bare.network) is keras.Model
    assert np.array_equal(bare.network.encoder(ROWS), model.network.encoder(ROWS))
    with pytest.raises(WeightsError, match="no call"):
        bare.predict(ROWS)


@pytest.mark.slow
def test_texts_come_as_lines_a_list_or_a_column(desk):
    desk.write("vocab.txt", "card\nlost\nfee\n")
    run = train(desk, "reader_of_a_file", "texts")
    (desk.path / "vocab.txt").unlink()
    expected = by_keras(run, tf.constant(TEXTS))[:, 1]
    assert len(set(expected)) == len(TEXTS)
    desk.write("new.txt", "\n".join(TEXTS) + "\n")
    desk.write("new.csv", "\n".join(["message", *TEXTS]))
    for file in ("new.txt", "new.csv"):
        found = pd.read_csv(io.StringIO(desk("predict", run.id, file).out))
        assert found["prob_1"].tolist() == pytest.approx(expected, abs=1e-6)
    model = trialrun.load(run.path)
    for given in (TEXTS, np.array(TEXTS), pd.Series(TEXTS)):
        assert model.predict(given)["prob_1"].tolist() == pytest.approx(expected, abs=1e-6)
    with pytest.raises(ConfigError, match="as a list"):
        model.predict("card lost")


@pytest.mark.slow
def test_a_vocabulary_stays_with_its_weights(desk):
    backwards = {"env": {"BACKWARDS": "1"}}
    whole = train(desk, "reader", "texts")
    expected = trialrun.load(whole.path).predict(TEXTS)

    paused = train(desk, "reader", "texts", "train.stop_at=4", id="halves")
    desk.write("some.txt", "\n".join(TEXTS))
    assert desk("predict", "halves", "some.txt", **backwards).out == (
        desk("predict", "halves", "some.txt").out
    )
    desk("resume", "halves", **backwards)
    assert paused.digest == whole.digest

    frozen = ("train.init_from=reader", "optimizer.lr=1e-12")
    warm = train(desk, "reader", "texts", *frozen, id="warm", **backwards)
    pd.testing.assert_frame_equal(trialrun.load(warm.path).predict(TEXTS), expected, atol=1e-6)


@pytest.mark.slow
def test_a_run_that_was_made_longer_and_paused_gives_its_newer_weights(project):
    usual = ("model.widths=[4]", "train.eval_every=10")
    first = project.train(*usual, "train.steps=10", "id=first")
    stale = trialrun.load(first.path).network.get_weights()
    project("resume", "first", "train.steps=100", "train.stop_at=40")
    newer = trialrun.load(first.path).network.get_weights()
    assert not np.allclose(stale[0], newer[0])
    warm = project.train(*usual, "train.steps=1", "optimizer.lr=1e-12", "train.init_from=first")
    assert np.allclose(trialrun.load(warm.path).network.get_weights()[0], newer[0])


@pytest.mark.slow
def test_a_model_of_float_pixels_takes_image_files_only_on_request(project):
    project.write(
        "photos.py",
        """
        import keras
        from keras import layers

        def model(scale):
            first = [keras.Input((4, 4, 3)), layers.Rescaling(scale), layers.Flatten()]
            model = keras.Sequential([*first, layers.Dense(2, activation="softmax")])
            model.compile("adam", "sparse_categorical_crossentropy")
            return model

        def data():
            return keras.utils.image_dataset_from_directory("pictures", image_size=(4, 4))
        """,
    )
    pixels = np.random.default_rng(0).integers(0, 256, (24, 4, 4, 3), np.uint8)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(project.write(f"pictures/{index % 2}/{index}.png", ""))
    own = (
        "model=custom",
        "data=custom",
        "model._target_=photos.model",
        "data._target_=photos.data",
    )
    run = project.train(*own, "train.steps=2", f"model.scale={1 / 255}")
    assert "--raw-pixels" in project("predict", run.id, "pictures/0/0.png", code=3).err
    done = project("predict", run.id, "pictures/0/0.png", "--raw-pixels")
    expected = by_keras(run, pixels[:1].astype("float32"))[:, 1]
    assert pd.read_csv(io.StringIO(done.out))["prob_1"].tolist() == pytest.approx(
        expected, abs=1e-6
    )
