"""Image data sets: bit depths, formats, EXIF tags, split folders and tables of labels."""

import io
import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image

from runner.config.settings import Target
from runner.config.tree import from_yaml
from runner.core.source import Context
from runner.datasets import tfrecords
from runner.errors import ConfigError, DataError
from runner.factory.parts import open_source
from runner.serving.inputs import Request
from runner.serving.predicting import encoder_of
from runner.serving.signature import Signature
from runner.workloads.images import image_files, images
from tests.datasets.test_sources import example
from tests.harness import ROOT
from tests.samples import source_of, whole, write_images

RAMP = np.linspace(0, 1, 1024).reshape(32, 32)
UNSPLIT = {"val_fraction": 0, "test_fraction": 0}


def save(file, pixels=None, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.uint8(255 * RAMP) if pixels is None else pixels).save(file, **options)
    return file


def write_scans(folder, pixels, suffix="tif"):
    for name, turned in {"down": pixels, "right": pixels.T.copy()}.items():
        for number in range(4):
            save(folder / name / f"{number}.{suffix}", turned)
    return folder


def opened(path, context, **settings):
    shipped = from_yaml((ROOT / "conf/data/image_folder.yaml").read_text())
    return open_source(Target(**shipped | {"path": str(path)} | settings), context)


def scored(path, trained, **settings):
    return opened(path, Context(spec=trained.spec, encoding=trained.encoding), **settings)


def served(source, raw):
    """The inputs that a model of this source gets from `raw`, and the warnings."""
    shape, warnings = source.spec.input_shape, []
    signature = Signature(
        inputs={"dtype": "float32", "shape": shape},
        outputs={},
        classes=[],
        encoding=source.encoding,
    )
    batches = list(encoder_of(signature).batches(raw, Request(warnings.append)))
    return np.concatenate([batch.values for batch in batches]), warnings


@pytest.mark.parametrize(
    ("dtype", "black", "white", "suffix"),
    [
        ("uint16", 0, 4095, "png"),
        ("uint16", 30_000, 32_000, "tif"),
        ("int32", -1000, 3000, "tif"),
        ("int32", 0, 5_000_000, "tif"),
        ("float32", 0, 255, "tif"),
        ("float32", -0.002, 0.003, "tif"),
    ],
)
def test_deep_images_keep_their_contrast_by_every_route(tmp_path, dtype, black, white, suffix):
    pixels = (black + (white - black) * RAMP).astype(dtype)
    source = source_of("image_folder", write_scans(tmp_path, pixels, suffix), **UNSPLIT)
    inputs = whole(source, "train")["inputs"]
    assert np.allclose(inputs[0, ..., 0], RAMP, atol=1e-3)
    assert len(np.unique(inputs[0])) == RAMP.size
    assert not source.warnings
    first = tmp_path / f"down/0.{suffix}"
    for raw in (first, [first.read_bytes()], pixels):
        assert np.array_equal(served(source, raw)[0], inputs[:1])


def test_the_range_comes_from_the_training_files_or_the_setting(tmp_path):
    write_scans(tmp_path / "train", np.uint16(4095 * RAMP))
    write_scans(tmp_path / "test", np.uint16(60_000 * RAMP))
    source = source_of("image_folder", tmp_path)
    assert source.encoding["ranges"] == {"integer": [0, 4095]}
    assert "8 images lose their contrast" in source.warnings[0]
    assert "4095 is white" in served(source, tmp_path / "test/down/0.tif")[1][0]
    assert scored(tmp_path / "test", source).encoding == source.encoding
    given = source_of("image_folder", tmp_path, pixel_range=[0, 60_000])
    assert np.allclose(whole(given, "test")["inputs"][0, ..., 0], RAMP, atol=1e-3)
    with pytest.raises(ConfigError, match="smaller number first"):
        source_of("image_folder", tmp_path, pixel_range=[5, 5])


def test_hot_pixels_and_nans_do_not_flatten_an_image(tmp_path):
    pixels = np.float32(100 * RAMP)
    pixels[3, 3], pixels[4, 4] = 1e9, np.nan
    inputs = whole(source_of("image_folder", write_scans(tmp_path, pixels)), "train")["inputs"]
    assert (inputs[0, 3, 3], inputs[0, 4, 4]) == (1, 0)
    assert inputs[0].std() > 0.1


def test_16_bit_colour_keeps_its_low_bytes():
    values = np.uint16(4095 * np.stack([RAMP, RAMP.T, 1 - RAMP], 2))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", 32, 32, 16, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    )
    assert np.array_equal(image_files.read_full_depth(png), values)
    assert np.array_equal(images.load(png, (32, 32, 3)), Image.open(io.BytesIO(png)))


def test_masks_and_records_learn_the_range_too(tmp_path):
    records = []
    for number in range(4):
        file = save(tmp_path / f"train/images/{number}.png", np.uint16(4095 * RAMP))
        save(tmp_path / f"train/masks/{number}.png", np.uint8(RAMP > 0.5))
        records.append(tfrecords.framed(example(png=[file.read_bytes()], label=[number % 2])))
    (tmp_path / ".records").write_bytes(b"".join(records))
    features = {"png": {"type": "image", "shape": [32, 32, 1]}, "label": {"type": "int"}}
    for source in (
        source_of("masks", tmp_path, **UNSPLIT),
        source_of("tfrecord", tmp_path / ".records", features=features, **UNSPLIT),
    ):
        assert np.allclose(whole(source, "train")["inputs"][..., 0], RAMP, atol=1e-3)
        assert np.allclose(served(source, file)[0][..., 0], RAMP, atol=1e-3)


def test_every_format_is_read_and_other_files_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a program was run"))
    for name in ("a/0.jfif", "a/1.TGA", "a/2.jp2", "a/3.pcx", "b/0.avif", "c/drawing.eps"):
        save(tmp_path / name)
    save(tmp_path / "b/no_suffix", format="PNG")
    save(tmp_path / "loose.png")
    (tmp_path / "a/notes.txt").write_text("no image")
    source = source_of("image_folder", tmp_path, channels=1, **UNSPLIT)
    assert np.abs(whole(source, "train")["inputs"][..., 0] - RAMP).max() < 0.1
    assert (source.size("train"), source.spec.classes) == (6, ("a", "b"))
    for part in ("skipped: 3", "notes.txt", "drawing.eps", "loose.png is in no class"):
        assert part in source.warnings[0]
    inputs, (warning,) = served(source, tmp_path)
    assert len(inputs) == 7
    assert "skipped: 2" in warning
    with pytest.raises(DataError, match="not an image"):
        served(source, [(tmp_path / "c/drawing.eps").read_bytes()])


def test_lab_images_keep_their_colour(tmp_path):
    for name, colour in {"red": (128, 200, 128), "green": (128, 50, 128)}.items():
        (tmp_path / name).mkdir()
        Image.new("LAB", (8, 8), colour).save(tmp_path / name / "0.tif")
    assert opened(tmp_path, Context(), **UNSPLIT).spec.input_shape == (8, 8, 3)


def test_an_odd_exif_tag_does_not_stop_an_image(tmp_path):
    # The orientation, and a resolution that is text where a fraction belongs.
    tags = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    pixels = np.uint8(255 * RAMP[:16])
    rotated = image_files.read(save(tmp_path / "odd.png", pixels, exif=odd))
    assert np.array_equal(rotated, np.rot90(pixels, -1))
    damaged = save(tmp_path / "damaged.png", pixels, exif=b"Exif\0\0not a TIFF header")
    assert np.array_equal(image_files.read(damaged), pixels)


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("Training", "Validation", "Testing"),
        ("TRAIN", "dev", "TEST"),
        ("training_set", "valid-set", "TestSet"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
        ("train2017", "val2017", "test2017"),
    ],
)
def test_folders_named_for_splits_are_the_splits(tmp_path, names):
    for name, count in zip(names, (4, 3, 2), strict=True):
        write_images(tmp_path / name, count, side=6 + count)
    source = source_of("image_folder", tmp_path)
    assert (source.spec.classes, source.warnings) == (("blue", "red"), [])
    assert [source.size(split) for split in ("train", "val", "test")] == [8, 6, 4]
    assert scored(tmp_path, source).size("test") == 4


def test_splits_may_lie_inside_classes_or_masks(tmp_path):
    for folder in ("images", "masks"):
        for name in ("train/0", "train/1", "val/0"):
            save(tmp_path / folder / f"{name}.png", np.uint8(RAMP > 0.5))
    assert source_of("image_folder", tmp_path, test_fraction=0).size("val") == 2
    assert source_of("masks", tmp_path, test_fraction=0).size("val") == 1


def test_an_unlabelled_test_folder_is_skipped_and_a_train_may_be_a_class(tmp_path):
    write_images(tmp_path / "contest/train", 10)
    save(tmp_path / "contest/test/0.png")
    source = source_of("image_folder", tmp_path / "contest")
    assert source.size("test") == 3
    assert "test/0.png is in no class" in source.warnings[0]
    for name in ("car", "test_tube", "train"):
        save(tmp_path / "things" / name / "0.png")
    assert source_of("image_folder", tmp_path / "things").spec.outputs == 3


def labelled(folder, text, wanted=None, **settings):
    for number in range(4):
        save(folder / f"{number}.png")
    (folder / "labels.csv").write_text(text.replace(" / ", "\n") + "\n")
    return source_of(
        "image_folder", folder, wanted, **{"labels": "labels.csv"} | UNSPLIT | settings
    )


@pytest.mark.parametrize(
    ("text", "kind", "names", "targets"),
    [
        ("file,label / 3.png,NA / 2.png,EU / 1.png,NA / 0.png,EU", "class", "EU NA", [0, 1, 0, 1]),
        ("cat;id / 1;0 / 1;1 / 0;2 / 0;3", "class", "0 1", [1, 1, 0, 0]),
        ("file,area / 0,01 / 1,02 / 2,01 / 3,02", "class", "01 02", [0, 1, 0, 1]),
        ("file;age / 0;1,5 / 1;2,5 / 2;3 / 3;4", "value", "0", [[1.5], [2.5], [3], [4]]),
        ("file,x / 0,a|b / 1,a / 2,b / 3,", "labels", "a b", [[1, 1], [1, 0], [0, 1], [0, 0]]),
        ("file,x / 0,a;b / 1,a / 2,b / 3,b", "labels", "a b", [[1, 1], [1, 0], [0, 1], [0, 1]]),
        (
            "f,a,b / 0,1,1 / 1,1,0 / 2,0,1 / 3,0,0",
            "labels",
            "a b",
            [[1, 1], [1, 0], [0, 1], [0, 0]],
        ),
        ("f,a,b / 0,1,0 / 1,1,0 / 2,0,1 / 3,0,1", "class", "a b", [0, 0, 1, 1]),
        (",id,y / 0,3,a / 1,2,a / 2,1,b / 3,0,b", "class", "a b", [1, 1, 0, 0]),
        ("0.png,a / 1.png,b / 2.png,a / 3.png,b", "class", "a b", [0, 1, 0, 1]),
    ],
)
def test_a_table_labels_a_flat_folder(tmp_path, text, kind, names, targets):
    source = labelled(tmp_path, text)
    assert (source.spec.target, source.spec.classes) == (kind, tuple(names.split()))
    assert (whole(source, "train")["targets"].tolist(), source.warnings) == (targets, [])
    assert labelled(tmp_path, text, labels=None).digest == source.digest


def test_labels_and_images_that_do_not_match_are_named(tmp_path):
    text = "file,label / 0.png,a / 1.png,b / 2.png, / 9.png,a"
    with pytest.raises(DataError, match=r"(?s)1 labels have no image.*9\.png"):
        labelled(tmp_path, text)
    source = labelled(tmp_path, text, skip_bad=True)
    assert source.size("train") == 2
    assert "2.png has no label" in source.warnings[1]
    twice = "file,label / 0.png,a / 0.png,b / 1.png,b"
    with pytest.raises(DataError, match=r"0\.png has several rows"):
        labelled(tmp_path, twice)
    targets = whole(labelled(tmp_path, twice, "labels"), "train")["targets"]
    assert targets.tolist() == [[1, 1], [0, 1]]
    two = "file,kind,made by / 0.png,a,x / 1.png,b,y"
    with pytest.raises(ConfigError, match=r"'data\.target=made by'"):
        labelled(tmp_path, two)
    assert labelled(tmp_path, two, target="kind").spec.classes == ("a", "b")


def test_other_data_is_scored_by_its_own_labels(tmp_path):
    source = labelled(tmp_path / "old", "file,label / 0.png,a / 1.png,b")
    labelled(tmp_path / "new", "file,label / 0.png,b / 1.png,a")
    other = scored(tmp_path / "new", source, labels=str(tmp_path / "old/labels.csv"))
    assert whole(other, "test")["targets"].tolist() == [1, 0]
