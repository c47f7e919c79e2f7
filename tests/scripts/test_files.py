"""Where a trial's script writes, and what it reads back."""

import io
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from matplotlib.figure import Figure
from PIL import Image

from runner.scripts.files import writing_into


def contents(folder: Path) -> dict[str, Any]:
    """Each entry below a folder. A link counts by its target, and the runs do not count."""
    paths = (path for path in folder.rglob("*") if "runs" not in path.relative_to(folder).parts)
    return {
        str(path.relative_to(folder)): (
            path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()
        )
        for path in paths
    }


@dataclass
class Machine:
    root: Path

    @property
    def working(self) -> Path:
        return self.root / "project"

    def outputs(self, number: int = 0) -> Path:
        return self.working / "runs" / str(number) / "outputs"

    def trial(self, number: int = 0) -> AbstractContextManager[None]:
        self.outputs(number).parent.mkdir(parents=True, exist_ok=True)
        return writing_into(self.outputs(number), self.working)


@pytest.fixture
def machine(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Machine:
    names = ("project/notes.txt", "project/logs/old/a.txt", "project/data/cats/1.txt", "far/b.txt")
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("user")
    monkeypatch.chdir(tmp_path / "project")
    return Machine(tmp_path)


def small_model(value: int) -> keras.Model:
    layer = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(value))
    return keras.Sequential([keras.Input((1,)), layer])


def write_h5(path: str, value: int) -> None:
    with h5py.File(path, "w") as file:
        file["x"] = value


def read_h5(path: str) -> Any:
    with h5py.File(path) as file:
        return file["x"][()]


def write_zip(path: str, value: int) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(str(value), "")


def read_zip(path: str) -> Any:
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()[0]


def write_tar(path: str, value: int) -> None:
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo(str(value)))


def read_tar(path: str) -> Any:
    with tarfile.open(path) as archive:
        return archive.getnames()[0]


def run_sql(path: str, statement: str) -> Any:
    with closing(sqlite3.connect(path)) as database:
        return database.execute(statement).fetchone()


def write_gfile(path: str, value: int) -> None:
    with tf.io.gfile.GFile(path, "w") as file:
        file.write(str(value))


def write_records(path: str, value: int) -> None:
    with tf.io.TFRecordWriter(path) as writer:
        writer.write(b"%d" % value)


def write_checkpoint(path: str, value: int) -> None:
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(x=tf.Variable(value)), path, 1)
    manager.save()
    manager.save()


def read_checkpoint(path: str) -> Any:
    tf.train.Checkpoint(x=(x := tf.Variable(0))).restore(tf.train.latest_checkpoint(path))
    return x


def write_summary(path: str, value: int) -> None:
    with (writer := tf.summary.create_file_writer(path)).as_default():
        tf.summary.scalar("x", value, 0)
    writer.close()


def read_summary(path: str) -> Any:
    records = tf.data.TFRecordDataset(tf.io.gfile.glob(f"{path}/events*"))
    events = (tf.compat.v1.Event.FromString(record.numpy()) for record in records)
    return max(tf.make_ndarray(one.tensor) for event in events for one in event.summary.value)


def write_cache(path: str, value: int) -> None:
    for name in tf.io.gfile.glob(f"{path}.*"):
        tf.io.gfile.remove(name)
    list(tf.data.Dataset.from_tensors(value).cache(path))


def write_atomically(path: str, value: int) -> None:
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path) or ".", delete=False) as file:
        file.write(str(value))
    os.replace(file.name, path)


def write_in_a_map(path: str, value: int) -> None:
    def write(name: tf.Tensor) -> tf.Tensor:
        tf.io.write_file(name, str(value))
        return name

    list(tf.data.Dataset.from_tensors(path).map(write))


def first(dataset: tf.data.Dataset) -> Any:
    return next(dataset.as_numpy_iterator())


def text_of(path: str) -> str:
    return Path(path).read_text()


WRITERS: dict[str, tuple[Callable[[str, int], Any], Callable[[str], Any]]] = {
    "a.txt": (lambda path, x: Path(path).write_text(str(x)), text_of),
    "atomic": (write_atomically, text_of),
    "a.npy": (np.save, np.load),
    "numbers": (lambda path, x: np.savetxt(path, [x]), np.loadtxt),
    "a.h5": (write_h5, read_h5),
    "a.zip": (write_zip, read_zip),
    "a.tar": (write_tar, read_tar),
    "a.db": (
        lambda path, x: run_sql(path, f"pragma user_version={x}"),
        lambda path: run_sql(path, "pragma user_version")[0],
    ),
    "pandas.parquet": (
        lambda path, x: pd.DataFrame({"x": [x]}).to_parquet(path),
        lambda path: pd.read_parquet(path).x[0],
    ),
    "arrow.parquet": (
        lambda path, x: pq.write_table(pa.table({"x": [x]}), path),
        lambda path: pq.read_table(path)["x"][0].as_py(),
    ),
    "a.png": (
        lambda path, x: Figure((x, 1), dpi=1).savefig(path),
        lambda path: Image.open(io.BytesIO(Path(path).read_bytes())).width,
    ),
    "gfile": (write_gfile, lambda path: tf.io.read_file(path).numpy()),
    "mapped": (
        write_in_a_map,
        lambda path: first(tf.data.Dataset.list_files(path).map(tf.io.read_file)),
    ),
    "records": (write_records, lambda path: first(tf.data.TFRecordDataset(path))),
    "checkpoints": (write_checkpoint, read_checkpoint),
    "board": (write_summary, read_summary),
    "cache": (write_cache, lambda path: first(tf.data.Dataset.from_tensors(0).cache(path))),
    "dataset": (
        lambda path, x: tf.data.Dataset.from_tensors(x).save(path),
        lambda path: first(tf.data.Dataset.load(path)),
    ),
    "model.keras": (
        lambda path, x: small_model(x).save(path),
        lambda path: keras.models.load_model(path).get_weights()[0].item(),
    ),
    "exported": (
        lambda path, x: small_model(x).export(path, verbose=False),
        lambda path: tf.saved_model.load(path).variables[0].numpy().item(),
    ),
}
SLOW = ("exported", "model.keras", "mapped", "dataset", "checkpoints", "board", "records", "cache")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in WRITERS]
)
def test_each_trial_reads_back_its_own_and_the_users_stays(machine: Machine, name: str) -> None:
    write, read = WRITERS[name]
    earlier = [name, f"logs/old/{name}", f"{machine.working}/data/{name}", f"{machine.root}/{name}"]
    paths = [*earlier, f"{machine.root}/new/deep/{name}", f"../far/{name}"]
    for path in earlier:
        write(path, 1)
    before = contents(machine.root)
    for number in (0, 1):
        with machine.trial(number):
            assert [int(read(path)) for path in earlier] == [1] * len(earlier)
            os.makedirs(f"{machine.root}/new/deep")
            for path in paths:
                write(path, number + 2)
                assert int(read(path)) == number + 2, path
        assert contents(machine.root) == before
    with machine.trial(0):  # As after a resume.
        assert [int(read(path)) for path in paths] == [2] * len(paths)
    assert list(machine.outputs(1).glob(f"logs/old/{name}*"))
    assert list(machine.outputs(1).glob(f"_outside{machine.root}/new/deep/{name}*"))
    assert not any(path.is_symlink() for path in (machine.working / "runs").rglob("*"))


def append(path: str) -> None:
    with open(path, "a") as file:
        file.write("!")


def overwrite_the_start(path: str) -> None:
    with open(path, "r+") as file:
        file.write("U")


def in_a_child(code: str) -> None:
    subprocess.run([sys.executable, "-c", f"import os, pathlib; {code}"], check=True)


def in_spawned_workers(at: str) -> None:
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        names = ("notes.txt", "logs/old/a.txt", "logs/old/b.txt", "logs/old/c.txt")
        pool.starmap(Path.write_text, [(Path(at + name), "child") for name in names], 1)


CHANGES: dict[str, Callable[[str], Any]] = {
    "append": lambda at: append(f"{at}logs/old/a.txt"),
    "r+": lambda at: overwrite_the_start(f"{at}notes.txt"),
    "child": lambda at: (
        os.remove(f"{at}logs/old/a.txt"),
        in_a_child("assert not os.listdir('logs/old'); open('no' + 'tes.txt', 'a').write('!')"),
    ),
    "spawn": in_spawned_workers,
    "remove": lambda at: os.remove(f"{at}logs/old/a.txt"),
    "truncate": lambda at: os.truncate(f"{at}notes.txt", 1),
    "rename": lambda at: (os.rename(f"{at}logs", f"{at}kept"), append(f"{at}kept/old/a.txt")),
    "move": lambda at: shutil.move(f"{at}notes.txt", f"{at}data/cats"),
    "rmtree": lambda at: (shutil.rmtree(f"{at}logs"), os.makedirs(f"{at}logs/old")),
    "gfile.rmtree": lambda at: (append(f"{at}logs/new"), tf.io.gfile.rmtree(f"{at}logs")),
    "copytree": lambda at: shutil.copytree(f"{at}logs", f"{at}data", True, dirs_exist_ok=True),
    "dots": lambda at: append(f"{at}data/cats/../../notes.txt"),
    "chdir": lambda at: (os.chdir(f"{at}logs"), append("old/a.txt"), os.chdir("..")),
    "symlink": lambda at: (os.symlink(f"{at}logs", "last"), append("last/old/a.txt")),
    "hard link": lambda at: (os.link(f"{at}notes.txt", "other"), append("other")),
    "shell": lambda at: os.system(f"rm -rf {at}logs/; echo 1 >>{at}notes.txt >{at}data/cats/2"),
    "program": lambda at: subprocess.run(["cp", "notes.txt", f"{at}logs/old/a.txt"], check=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_absolute", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_trial_sees_what_python_would(machine: Machine, name: str, is_absolute: bool) -> None:
    at, before = f"{machine.working}/" * is_absolute, contents(machine.root)
    with machine.trial():
        CHANGES[name](at)
        seen = contents(Path(at))
    assert contents(machine.root) == before
    CHANGES[name](at)
    assert seen == contents(machine.working)


def test_only_outputs_remain_and_no_data_is_linked_one_by_one(machine: Machine) -> None:
    with machine.trial():
        os.makedirs("logs")
        with pytest.raises(FileExistsError):
            os.makedirs("logs")
        Path("data/stats.json").write_text("{}")
        with open("notes.txt", "r+"):
            pass
        assert list(Path("data").rglob("*.txt")) == [Path("data/cats/1.txt")]
        assert subprocess.getoutput("find . -name 1.txt") == ""
        assert sum(files.count("stats.json") for _, _, files in os.walk(machine.working)) == 1
    assert contents(machine.outputs().parent).keys() == {
        *("outputs", "outputs/data", "outputs/data/stats.json")
    }


def test_an_append_that_is_closed_late_is_kept(machine: Machine) -> None:
    with machine.trial():
        file = open("notes.txt", "a")  # noqa: SIM115
        file.write("!")
    file.close()
    assert contents(machine.outputs()) == {"notes.txt": b"user!"}


def test_a_killed_trial_goes_on_with_its_outputs(machine: Machine) -> None:
    if not (child := os.fork()):
        with machine.trial():
            os.makedirs("out")
            append("logs/old/a.txt")
            os._exit(9)
    os.waitpid(child, 0)
    with machine.trial():
        os.makedirs("out")
        append("logs/old/a.txt")
    assert contents(machine.outputs()) == {
        **dict.fromkeys(("out", "logs", "logs/old"), True),
        "logs/old/a.txt": b"user!!",
    }
    assert os.listdir(machine.outputs().parent) == ["outputs"]


def test_caches_and_the_run_are_written_in_place(
    machine: Machine, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("HOME", str(machine.working))
    (machine.working / ".keras").mkdir()
    monkeypatch.setenv("HF_HOME", str(machine.root / "hub"))
    files = [machine.working / ".keras/a", machine.root / "hub/a", machine.outputs().with_name("a")]
    with machine.trial(), tempfile.TemporaryDirectory() as scratch:
        for file in (*files, Path(scratch, "a")):
            file.parent.mkdir(exist_ok=True)
            file.write_text("shared")
        assert subprocess.getoutput(f"cd /; cat .{scratch}/a") == "shared"
    assert [file.read_text() for file in files] == ["shared"] * 3


def test_clearing_the_folder_of_runs_loses_no_run(machine: Machine) -> None:
    with machine.trial(1):
        append("notes.txt")
    with machine.trial(0):
        machine.outputs(0).with_name("result.json").touch()
        shutil.rmtree(machine.working / "runs")
        assert not os.path.exists("runs")
    assert machine.outputs(0).with_name("result.json").exists()
    assert (machine.outputs(1) / "notes.txt").read_text() == "user!"
