"""train.init_from, and the archives and downloads that it takes."""

import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import keras
import numpy as np
import pytest

import trialrun
from runner.artifacts import packages
from runner.artifacts.tensors import tensors_at
from runner.artifacts.warm_start import warm_start
from runner.utils import downloads
from tests.samples import write_images

CONVNET = ("model=convnet", "model.filters=[4]", "model.widths=[]", "model.batch_norm=true")
NAME = "models_convnet_at_digits.tar.gz"


@pytest.fixture(scope="module")
def archive(shared_project):
    shared_project.train(*CONVNET, "id=first", "train.steps=10")
    shared_project("export", "first", "--format", "archive")
    return shared_project.path / NAME


@pytest.fixture
def site(archive, monkeypatch, tmp_path):
    """A server that has the archive, and cuts off as many answers as `cuts` says."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            if self.path != f"/{NAME}":
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", len(server.content))
            self.end_headers()
            server.cuts -= 1
            return self.wfile.write(server.content[: 1000 if server.cuts >= 0 else None])

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.cuts, server.content = [], 0, archive.read_bytes()
    server.url = f"http://127.0.0.1:{server.server_port}/"
    server.sha256 = hashlib.sha256(server.content).hexdigest()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(downloads, "_PAUSES_SECONDS", (0, 0))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def weights(file):
    return {str(tensor): tensor.value for tensor in tensors_at(file)}


def files_in(folder):
    found = (each for each in folder.rglob("*") if each.is_file() and each.suffix != ".lock")
    return {each: each.read_bytes() for each in found if "matplotlib" not in each.parts}


@pytest.mark.slow
def test_fine_tuning_from_a_server_moves_only_what_is_trainable(project, site, archive):
    write_images(project.path / "photos")
    site.cuts = 1
    run = project.train(
        *(*CONVNET, "train.steps=10", "train.trainable=[logits]"),
        f"train.init_from={site.url}#sha256={site.sha256}",
    )
    assert site.asked == [f"/{NAME}"] * 2
    before, after = weights(archive), weights(run.path / "model.keras")
    moved = {name for name in before if not np.array_equal(before[name], after[name])}
    assert (moved, len(before) > 6) == ({"logits/0", "logits/1"}, True)

    on_photos = ("data=image_folder", "data.path=photos", "data.channels=1", "train.batch_size=8")
    start = f"train.init_from={site.url}{NAME}#sha256={site.sha256}"
    other = project.train(*CONVNET, *on_photos, "train.steps=1", start)
    assert len(site.asked) == 2
    said = " ".join((other.path / "run.log").read_text().split())
    assert f"{len(before) - 2} of {len(before)} tensors" in said
    assert "logits/kernel (64x10 there, 64x2 here)" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "cuts", "cause"),
    [("absent.tar.gz", 0, "404"), ("", 3, "cut off"), (f"#sha256={'0' * 64}", 0, "SHA-256")],
)
def test_a_failed_download_leaves_everything_as_it_was(project, site, ending, cuts, cause):
    trialrun.load(f"{site.url}{NAME}#sha256={site.sha256}")
    before, site.cuts = files_in(project.path), cuts
    start = f"train.init_from={site.url}{ending}"
    assert cause in project(*CONVNET, "tracking.mode=offline", start, code=3).err
    assert files_in(project.path) == before


def test_a_download_that_is_no_model_is_not_kept(site):
    whole, site.content = site.content, b"<html>Please sign in</html>"
    with pytest.raises(trialrun.DataError, match="The download is damaged, or is not a model"):
        trialrun.load(site.url + NAME)
    site.content = whole
    assert trialrun.load(site.url + NAME).classes == list("0123456789")


def test_weights_that_fit_nothing_are_exit_4(shared_project, archive):
    np.savez(shared_project.path / "a.npz", x=np.eye(100), y=np.arange(100) % 2)
    words = ("data=npz", "data.path=a.npz", "model.widths=[7]", "tracking.mode=offline")
    done = shared_project(*words, "train.init_from=first@last", code=4)
    assert "logits/kernel (64x10 there, 7x2 here)" in " ".join(done.err.split())


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.h5"])
def test_weights_are_read_from_a_file_whose_code_is_never_run(tmp_path, name):
    def network(*more):
        inner = keras.Sequential([keras.layers.Dense(3, name="inner")], name="block")
        return keras.Sequential([keras.Input([2]), inner, *more, keras.layers.Dense(1, name="out")])

    stored = network(keras.layers.Lambda(lambda x: x), keras.layers.Dense(3, name="extra"))
    (stored.save_weights if "weights" in name else stored.save)(file := tmp_path / name)
    model = network()
    lines = warm_start(model, file)
    assert (lines[0][:14], lines[1]) == ("4 of 4 tensors", "not used: extra/0, extra/1")
    assert np.array_equal(model.weights[0], stored.weights[0])
    assert np.array_equal(model.weights[2], stored.weights[4])
    with pytest.raises(trialrun.WeightsError):
        trialrun.load(file)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("../escaped", {}, "outside its folder"),
        ("link", {"type": tarfile.SYMTYPE, "linkname": "../escaped"}, "is a link"),
        ("large", {"size": 1 << 21}, "which is the limit"),
    ],
)
def test_an_archive_must_stay_inside_its_folder_and_its_size(
    archive, tmp_path, monkeypatch, name, changes, cause
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    monkeypatch.setattr(packages, "LARGEST_UNPACKED", 1 << 20)
    with tarfile.open(archive) as good, tarfile.open(tmp_path / NAME, "w:gz") as bad:
        for member in good:
            bad.addfile(member, good.extractfile(member))
        member = tarfile.TarInfo(name)
        for key, value in changes.items():
            setattr(member, key, value)
        bad.addfile(member, io.BytesIO(bytes(member.size)))
    with pytest.raises(trialrun.DataError, match=cause):
        trialrun.load(tmp_path / NAME)
    assert not files_in(cache)
