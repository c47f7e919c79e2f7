"""A finished id, repeated: the stored result if nothing has changed, and exit 2 otherwise."""

import json
import os
import re
import shutil
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from runner.errors import DataError
from runner.utils.downloads import download
from runner.utils.files import file_sha256

QUIET = ("tracking.mode=offline", "diagnostics.pictures=false", "train.steps=2")
FIXTURES = Path(__file__).parents[1] / "fixtures"
OWN = ("data=custom", "data._target_=own.data")


def write_table(project, seed):
    x = np.random.default_rng(0).random(60)
    rows = (f"{value},{'yes' if (value > 0.5) == seed else 'no'}" for value in x)
    project.write("t.csv", "\n".join(["x,left", *rows]))
    return "data=csv", "data.path=t.csv", "data.target=left"


def write_arrays(project, seed):
    x = np.random.default_rng(seed).random((60, 3))
    np.savez(project.path / "a.npz", x=x, y=np.arange(60) % 2)
    return "data=npz", "data.path=a.npz"


def write_images(project, seed):
    for index in range(24):
        image = Image.new("L", (4, 4), index + 100 * seed * (index == 17))
        image.save(project.write(f"pictures/{index % 2}/{index}.png", ""))
    return "data=image_folder", "data.path=pictures"


def write_function(project, seed):
    write_arrays(project, seed)
    project.write("own.py", "import numpy\ndata = lambda: tuple(numpy.load('a' + '.npz').values())")
    return OWN


def write_streamed(project, seed):
    write_images(project, seed)
    call = "keras.utils.image_dataset_from_directory('pictures', image_size=(4, 4))"
    project.write("own.py", f"import keras\ndata = lambda: {call}")
    return *OWN, "data.live=true", "data.val_fraction=0", "objective.metric=train/loss"


@pytest.mark.parametrize(
    "write",
    [
        write_table,
        *(
            pytest.param(write, marks=pytest.mark.slow)
            for write in (write_arrays, write_images, write_function, write_streamed)
        ),
    ],
)
def test_changed_data_is_refused_and_nothing_is_exported(project, write):
    words = (*write(project, 0), *QUIET, "id=nightly")
    words += () if write is write_streamed else ("train.batch_size=8",)
    project(*words)
    write(project, 0)  # The same bytes, with a new time.
    assert "nothing left to train" in project(*words).err
    write(project, 1)
    done = project(*words, "train.export_to=out.keras", code=2)
    assert "has changed" in done.err
    assert not done.out
    assert not (project.path / "out.keras").exists()


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [(), ("-m", "seed=0,1", "sweep.workers=1")])
def test_changed_code_and_its_files_are_named_but_not_what_it_writes(project, sweep):
    source = """
        import pathlib, time, keras

        def model(spec):
            width = int(open("width.txt").read()) + len(open("large.bin").read(1))
            log = pathlib.Path(open("where.txt").read()) / "log.txt"
            log.write_text(str(time.time()))
            return keras.Sequential([keras.Input([3]), keras.layers.Dense(width)])

        def hook():
            log = pathlib.Path(open("where.txt").read()) / "log.txt"
            return lambda *_: log.write_text(str(time.time())) and None
        """
    files = {"own.py": source, "width.txt": "1", "large.bin": "0" * (2 << 20)}
    for name, text in (files | {"log.txt": "old", "where.txt": str(project.path)}).items():
        project.write(name, text)
    own = ("model=custom", "model._target_=own.model", "hooks.log._target_=own.hook")
    words = (*sweep, *write_arrays(project, 0), *own, *QUIET, "train.batch_size=8", "id=nightly")
    project(*words)
    project.write("log.txt", "another run's")
    project(*words)
    for name, text in files.items():
        project.write(name, text + "\n\n")
    assert "own.py, width.txt, large.bin have changed" in project(*words, code=2).err
    assert "own.py" in project("resume", "nightly", "--current-code", code=2).err
    for name, text in files.items():
        project.write(name, text)
    write_arrays(project, 1)
    assert re.search("a.npz has changed|has changed: .*a.npz", project(*words, code=2).err)


@pytest.mark.slow
def test_replaced_starting_weights_are_refused(project):
    project(*QUIET, "train.export_to=start.keras")
    words = (*QUIET, "train.init_from=start.keras")
    words += (f"id={project(*words).out.strip()}",)  # The id that it was given by chance.
    project(*words)
    project(*QUIET, "seed=1", "train.export_to=start.keras")
    assert "train.init_from=start.keras has changed" in project(*words, code=2).err


@pytest.mark.slow
@pytest.mark.parametrize("release", sorted(FIXTURES.glob("release-*")), ids=lambda path: path.name)
def test_what_a_release_finished_is_not_called_changed(project, monkeypatch, release):
    from runner.run.launch import require_same_data
    from runner.run.staleness import require_same_inputs
    from runner.store.home import Home

    if (release / "project").exists():
        shutil.copytree(release / "project", project.path, dirs_exist_ok=True)
    shutil.copytree(release / "digits", project.home / "digits")
    monkeypatch.chdir(project.path)
    runs = [
        folder for folder in Home(project.home).folders() if folder.result_name == "result.json"
    ]
    assert runs
    for run in runs:
        config = run.config()
        if path := config.tree["data"].get("path"):
            config = config.with_values({"data.path": str(project.path / Path(path).name)})
        require_same_inputs(run, [config], [run])
        require_same_data(run, config, None)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [(), ("hydra/launcher=basic",)])
def test_a_sweep_shows_each_warning_of_its_trials_once(project, launcher):
    project.write(
        "own.py",
        """
        import keras

        class EachBatch(keras.callbacks.Callback):
            def on_test_batch_end(self, batch, logs=None):
                pass
        """,
    )
    words = ("hooks.each._target_=own.EachBatch", "backend.threads=2", "train.batch_size=1")
    sweep = project.sweep(*QUIET, *words, "backend.batch_shards=true", "seed=0,1", *launcher)
    assert sweep.done.err.count("is not told of single validation batches") == 1
    assert sweep.done.err.count("batch_shards=true has no effect") == 1


def test_a_url_is_asked_for_changes_unless_it_has_a_checksum(tmp_path):
    codes, served, file = [], tmp_path / "model", tmp_path / "cache" / "model"

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, code="-", size="-"):
            codes.append(int(code))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/model"
        for time, text in [(1000, "old"), (1000, "old"), (2000, "new")]:
            served.write_text(text)
            os.utime(served, (time, time))
            download(url, file, None)
            assert file.read_text() == text
        served.unlink()
        download(url, file, file_sha256(file))
        with pytest.raises(DataError, match="404"):
            download(url, file, None)
        server.shutdown()
    assert codes == [200, 304, 200, 404]


@pytest.mark.slow
def test_an_id_starts_nothing_while_its_server_is_silent(project):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"tracking.uri=http://127.0.0.1:{silent.getsockname()[1]}"
        assert "nothing was started" in project(uri, "id=nightly", code=75).err
    assert not list(project.home.glob("*/*"))


@pytest.mark.slow
def test_a_second_host_goes_offline_only_while_the_first_is_at_work(tracked):
    live = ("tracking.mode=live", "train.steps=2")
    lock = tracked.train(*live).path / ".lock"
    lock.write_text(json.dumps({"host": "elsewhere", "pid": 1}))
    assert "elsewhere is running in this home" in tracked(*live, "id=second").err
    os.utime(lock, (0, 0))  # Its container was killed long ago.
    tracked.train(*live, "id=third")
    names = {run.data.tags["trialrun.id"] for run in tracked.mlflow().search_runs(["1"])}
    assert "third" in names
    assert "second" not in names
