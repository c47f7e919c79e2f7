"""The built-in sources."""

import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from data import fashion_mnist
from data.digits import digits
from runner.core.source import Context
from runner.errors import DataError


@pytest.fixture(scope="module")
def source():
    return digits(Context(), val_fraction=0.15, test_fraction=0.15, split_seed=0)


def test_the_split_is_a_stratified_partition(source):
    assert sorted(np.concatenate(list(source.rows.values()))) == list(range(1797))
    for split in ("val", "test"):
        assert set(np.bincount(source.examples(source.rows[split])["targets"])) <= {26, 27, 28}
    without_val = digits(Context(), val_fraction=0, test_fraction=0.15, split_seed=0)
    assert np.array_equal(without_val.rows["test"], source.rows["test"])


def test_each_epoch_shows_every_example_in_a_new_order(source):
    first, second = source.stream(step=0, batch_size=64, seed=0).take(40)["index"].reshape(2, -1)
    assert set(first) == set(second) == set(source.rows["train"])
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("step", [0, 7, 20, 39])
def test_a_stream_can_start_at_any_step(source, step):
    whole = source.stream(step=0, batch_size=64, seed=3).take(90)
    stream = source.stream(step=step, batch_size=64, seed=3)
    taken = np.concatenate([stream.take(count)["inputs"] for count in (1, 45)])
    assert np.array_equal(taken, whole["inputs"][step : step + 46])


@pytest.fixture
def idx_folder(tmp_path):
    folder = tmp_path / "idx files"
    folder.mkdir()
    for part, count in {"train": 200, "t10k": 30}.items():
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.broadcast_to(labels[:, None, None] * 25, (count, 28, 28))
        for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    return folder


@pytest.mark.slow
def test_the_preset_trains_from_a_folder_that_may_move_but_not_change(project, idx_folder):
    words = ("experiment=fashion_mnist", "model.filters=[2]", "train.stop_at=2")
    run = project.train(*words, "data.path=idx files")
    assert run.path.parent.name == "fashion_mnist"
    moved = idx_folder.rename(project.path / "moved")
    assert "data.path=FOLDER" in project("resume", run.id, code=2).err
    labels = moved / "t10k-labels-idx1-ubyte.gz"
    original = gzip.decompress(labels.read_bytes())
    labels.write_bytes(original[:-1] + b"\0")
    assert "data has changed" in project("resume", run.id, "data.path=moved", code=2).err
    labels.write_bytes(original[:-1])
    assert "cut short" in project("resume", run.id, "data.path=moved", code=3).err
    labels.write_bytes(original)
    assert "180 train, 20 val, 30 test" in project("resume", run.id, "data.path=moved").err


@pytest.fixture
def download(idx_folder, tmp_path, monkeypatch):
    """Load Fashion-MNIST with its address pointed at a server for the small files."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=idx_folder))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    sums = {
        file.stem: hashlib.sha256(gzip.decompress(file.read_bytes())).hexdigest()
        for file in idx_folder.iterdir()
    }
    monkeypatch.setattr(fashion_mnist, "URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setattr(fashion_mnist, "SHA256", sums)
    monkeypatch.setattr(fashion_mnist, "cache_folder", lambda: tmp_path / "cache")
    yield partial(fashion_mnist.fashion_mnist, Context(), path=None, val_fraction=0.1, split_seed=0)
    server.shutdown()
    server.server_close()


def test_it_is_downloaded_once(download, idx_folder):
    digest = download().digest
    for file in idx_folder.iterdir():
        file.unlink()
    assert download().digest == digest


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda file: file.unlink(), "404"), (lambda file: file.write_text("x"), "SHA-256")],
)
def test_a_failed_download_says_what_to_do_and_is_not_kept(
    download, idx_folder, tmp_path, spoil, cause
):
    spoil(idx_folder / "train-images-idx3-ubyte.gz")
    with pytest.raises(DataError, match=f"{cause}.*data.path=FOLDER"):
        download()
    assert not list(tmp_path.glob("cache/*/*train-images*.gz"))
