"""data=npz, image_folder and tfrecord, and what a user's function may return."""

import io
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from runner.core.source import Context, ModelNeeds
from runner.datasets import tfrecords
from runner.datasets.users import Returned, as_source
from runner.errors import ConfigError, DataError
from runner.workloads.images import image_files
from runner.workloads.images.augmentation import Augmentation
from tests.samples import source_of, whole, write_images

X = np.random.default_rng(0).normal(50, 10, (60, 3)).astype(np.float32)
Y = np.arange(60) % 3


def test_arrays_are_read_by_key_and_npy_files_are_mapped(tmp_path):
    np.savez(tmp_path / "all.npz", features=X, y=Y, w=Y / 2)
    (folder := tmp_path / "apart").mkdir()
    for name, array in {"features": X, "y": Y, "w": Y / 2}.items():
        np.save(folder / name, array)
    settings = {"inputs": "features", "weight": "w", "classes": ["a", "b", "c"]}
    packed, apart = (source_of("npz", each, **settings) for each in (tmp_path / "all.npz", folder))
    assert (packed.digest, packed.spec.classes) == (apart.digest, ("a", "b", "c"))
    test = whole(apart, "test")
    assert np.array_equal(test["inputs"], X[test["index"]])
    assert np.array_equal(test["weights"], test["targets"] / 2)
    np.load(folder / "features.npy", mmap_mode="r+")[:] = 7  # Only a mapping sees this.
    assert (whole(apart, "test")["inputs"] == 7).all()
    with pytest.raises(ConfigError, match=r"data\.inputs to one of: features, w, y"):
        source_of("npz", folder)


def test_arrays_are_standardised_by_the_training_split(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    train = whole(source_of("npz", tmp_path, standardize=True), "train")["inputs"]
    assert np.allclose([train.mean(0), train.std(0) - 1], 0, atol=1e-5)


@pytest.mark.parametrize("kind", ["uint32", "float64", "datetime64[D]"])
def test_the_latest_arrays_are_held_out(tmp_path, kind):
    np.savez(tmp_path / "a.npz", x=X, y=Y, day=np.arange(60).astype(kind))
    assert list(source_of("npz", tmp_path, time="day").rows["test"]) == list(range(51, 60))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X.astype(object)}, "Python objects"),
        ({"x": np.where(np.arange(60)[:, None] == 7, np.nan, X)}, "Example 7 .* NaN"),
        ({"y": Y[:-1]}, "60 train inputs, but targets of shape"),
        ({"y": 0 * Y}, "1 distinct values"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **{"x": X, "y": Y} | arrays)
    with pytest.raises(DataError, match=message):
        source_of("npz", tmp_path).for_model(ModelNeeds())


def test_images_of_any_size_mode_and_format_come_out_alike(tmp_path):
    upright = Image.new("L", (16, 24), 0)
    upright.paste(200, (0, 0, 16, 12))
    exif = Image.Exif()
    exif[0x0112] = 6
    (folder := tmp_path / "tall" / "deeper").mkdir(parents=True)
    upright.save(folder / "0.png")
    upright.resize((32, 48), 0).convert("RGB").save(folder / "1.BMP")
    upright.convert("P").save(folder / "2.gif")
    upright.convert("CMYK").save(folder / "3.tiff")
    upright.convert("RGBA").save(folder / "4.webp", lossless=True)
    Image.fromarray(np.asarray(upright).astype(np.uint16) * 257).save(folder / "5.png")
    upright.rotate(90, expand=True).save(folder / "6.jpg", exif=exif, quality=100)
    for hidden in ("tall/._0.png", "tall/notes.txt", ".git/0.png", "__MACOSX/0.png"):
        (tmp_path / hidden).parent.mkdir(exist_ok=True)
        (tmp_path / hidden).write_text("not an image")
    (tmp_path / "wide").mkdir()
    Image.new("L", (24, 16)).save(tmp_path / "wide/0.png")

    source = source_of("image_folder", tmp_path, val_fraction=0, test_fraction=0)
    assert (source.spec.input_shape, source.spec.classes) == ((24, 16, 3), ("tall", "wide"))
    train = whole(source, "train")
    assert list(train["targets"]) == [0] * 7 + [1]
    differences = np.abs(train["inputs"][:7] - np.asarray(upright)[..., None] / 255)
    assert differences.mean((1, 2, 3)).max() < 0.02


def test_a_bad_image_is_named_or_left_out(tmp_path, monkeypatch):
    write_images(tmp_path)
    assert source_of("image_folder", tmp_path).size("train") == 16
    (tmp_path / "red/3.png").write_bytes((tmp_path / "red/3.png").read_bytes()[:100])
    Image.new("RGB", (11, 10)).save(tmp_path / "blue/huge.png")
    monkeypatch.setattr(image_files, "MOST_PIXELS", 100)
    with pytest.raises(DataError, match=r"(?s)2 of 25.*skip_bad.*huge.png has more.*red/3.png"):
        source_of("image_folder", tmp_path)
    source = source_of("image_folder", tmp_path, skip_bad=True, val_fraction=0, test_fraction=0)
    assert "2 bad images are left out" in source.warnings[0]
    train = whole(source, "train")
    assert list(train["inputs"].mean((1, 2)).argmax(1)) == [2] * 12 + [0] * 11
    assert list(train["targets"]) == [0] * 12 + [1] * 11


def test_images_whose_names_match_alike_stay_together(tmp_path):
    rows = source_of("image_folder", write_images(tmp_path), group=r"(\d+)\.png").rows
    assert [(len(each), len(set(each % 12))) for each in rows.values()] == [(16, 8), (4, 2), (4, 2)]


def test_augmentation_is_a_function_of_its_seed():
    image = np.random.default_rng(0).uniform(0.3, 0.7, (6, 6, 3)).astype(np.float32)

    def changed(seed=0, **settings):
        batch = {"inputs": tf.constant(np.stack([image] * 16))}
        return Augmentation(**settings)(batch, tf.constant([seed, 0]))["inputs"].numpy()

    flipped = {each.tobytes() for each in changed(flip="horizontal")}
    assert flipped == {image.tobytes(), image[:, ::-1].tobytes()}
    for setting in ("crop", "brightness", "contrast", "saturation"):
        first, again, other = (changed(seed, **{setting: 0.2}) for seed in (0, 0, 1))
        assert np.array_equal(first, again)
        assert not np.allclose(first, other)
        assert np.abs(first - image).mean() < 0.15


FEATURES = {"x": {"type": "float", "shape": [3]}, "label": {"type": "int"}}


def example(**features):
    made = tf.train.Example()
    for name, values in features.items():
        kind = {"f": "float_list", "i": "int64_list", "S": "bytes_list"}[
            np.array(values).dtype.kind
        ]
        getattr(made.features.feature[name], kind).value.extend(values)
    return made.SerializeToString(deterministic=True)


def write_records(folder, compression=""):
    folder.mkdir()
    for shard, rows in enumerate(np.split(np.arange(60), 3)):
        with tf.io.TFRecordWriter(str(folder / f"part-{shard}"), compression) as writer:
            for row in rows:
                writer.write(example(x=X[row], label=[Y[row]]))
    return folder


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_records_are_read_however_they_are_compressed(tmp_path, compression):
    folder = write_records(tmp_path / "records", compression)
    test = whole(source_of("tfrecord", folder / "part-*", features=FEATURES), "test")
    assert np.array_equal(test["inputs"], X[test["index"]])
    assert np.array_equal(test["targets"], Y[test["index"]])
    assert list(np.bincount(test["targets"])) == [3, 3, 3]
    (folder / "part-1").write_bytes((folder / "part-1").read_bytes()[:-9])
    with pytest.raises(DataError, match=r"part-1, record \d+"):
        source_of("tfrecord", folder, features=FEATURES)


def test_records_that_do_not_fit_their_description_are_named(tmp_path, monkeypatch):
    folder = write_records(tmp_path / "records")
    with pytest.raises(ConfigError, match=r"label \(int64_list of 1\), x \(float_list of 3\)"):
        source_of("tfrecord", folder)
    with (folder / "part-2").open("ab") as file:
        file.write(tfrecords.framed(example(x=X[0, :2], label=[0])))
    with pytest.raises(DataError, match=r"part-2, record 20: .*data\.features"):
        source_of("tfrecord", folder, features=FEATURES)
    monkeypatch.setattr(tfrecords, "LARGEST_RECORD", 10)
    with pytest.raises(DataError, match="record 0: it is larger than the limit"):
        source_of("tfrecord", folder, features=FEATURES)


def test_records_may_hold_images_and_names(tmp_path):
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    records = [
        example(png=[png.getvalue()], raw=[pixels.tobytes()], label=[name])
        for name in [b"dog", b"cat"] * 10
    ]
    (file := tmp_path / "r").write_bytes(zlib.compress(b"".join(map(tfrecords.framed, records))))
    for name, kind in {"png": "image", "raw": "raw"}.items():
        features = {name: {"type": kind, "shape": [4, 4, 3]}, "label": {"type": "text"}}
        source = source_of("tfrecord", file, features=features)
        assert source.spec.classes == ("cat", "dog")
        assert np.allclose(whole(source, "val")["inputs"], pixels / 255)


def test_a_stream_of_records_shuffles_each_epoch_and_starts_at_any_step(tmp_path):
    folder = write_records(tmp_path / "records")
    source = source_of("tfrecord", folder, features=FEATURES, shuffle_buffer=8)
    unbroken = source.stream(step=0, batch_size=8, seed=1).take(18)["index"]
    first, second, _ = unbroken.reshape(3, -1)
    assert set(first) == set(second) == set(whole(source, "train")["index"])
    assert not np.array_equal(first, second)
    for step in (4, 6, 11):
        stream = source.stream(step=step, batch_size=8, seed=1)
        taken = np.concatenate([stream.take(count)["index"] for count in (1, 6)])
        assert np.array_equal(taken, unbroken[step : step + 7])


@pytest.mark.slow
def test_a_run_on_records_resumes_to_the_same_bits(project):
    write_records(project.path / "records", "GZIP")
    words = (
        *("data=tfrecord", "data.path=records", "data.shuffle_buffer=8", "model.widths=[]"),
        *("data.features.x={type:float,shape:[3]}", "data.features.label.type=int"),
        *("train.batch_size=8", "train.steps=16"),
    )
    paused = project.train(*words, "train.stop_at=9")
    project("resume", paused.id)
    assert paused.digest == project.train(*words).digest


def test_a_users_function_may_return_arrays_or_datasets():
    def opened(given):
        return as_source(Returned(given), Context(), {})

    dataset = tf.data.Dataset.from_tensor_slices((X, Y))
    alike = [dataset, {"train": (X, Y)}]
    assert {opened(each).digest for each in alike} == {opened((X, Y)).digest}
    assert opened(((X, Y), (X[:5], Y[:5]))).size("test") == 5
    assert opened({"train": dataset, "validation": dataset.take(4)}).size("val") == 4
    for given, message in [(dataset.repeat(), "never ends"), (7, "returned a int")]:
        with pytest.raises(ConfigError, match=message):
            opened(given)
