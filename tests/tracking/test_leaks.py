"""Made-up secrets and marked rows, in every place that a user has them, never leave the machine."""

import gzip
import hashlib
import io
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.harness import ROOT, Project, mlflow_runs

MINE = """
    import os
    import sys

    import keras
    import pandas as pd

    API_KEY: str = "PLANTED01annotated"
    HEADERS = {"X-Api-Key": "PLANTED02header"}
    FALLBACK = os.getenv("TOKEN", "PLANTED03default")
    PASTED = "PLANTED04environment"
    DATABASE = "postgresql://bob:PLANTED05address@db/people"
    # db_pass = "PLANTED06comment"

    @keras.saving.register_keras_serializable()
    class Remote(keras.layers.Layer):
        def __init__(self, api_key, **rest):
            super().__init__(**rest)
            self.api_key = api_key

        def get_config(self):
            return super().get_config() | {"api_key": self.api_key}

        def call(self, x):
            return x

    def net(spec, password="PLANTED07argument"):
        inputs = keras.Input(spec.input_shape)
        return keras.Model(inputs, keras.layers.Dense(spec.outputs)(Remote(API_KEY)(inputs)))

    def data(conn="", db_pass="", login=""):
        for name in ("db.ini", "headers.json", "vocab.txt", "big.csv"):
            open(name).read()
        table = pd.read_csv("people.csv")
        print(table.head(), os.environ["SERVICE_TOKEN"], file=sys.stderr)
        return table[["age", "spend"]].to_numpy("float32"), (table.left == "yes").to_numpy(int)

    def hook(fails):
        def call(report):
            if fails:
                float(pd.read_csv("people.csv").email[0])
        return call
"""
SCRIPT = """
    import os

    import keras
    import pandas as pd
    import trialrun

    PASSWORD = "PLANTED08script"
    read = os.environ["SERVICE_TOKEN"]
    table = pd.read_csv("people.csv")
    first = table.email[0]

    def net(spec):
        assert PASSWORD and read and first
        return keras.Sequential([keras.Input(spec.input_shape), keras.layers.Dense(spec.outputs)])

    data = table[["age", "spend"]].to_numpy("float32"), (table.left == "yes").to_numpy(int)
    trialrun.run("train.epochs=1 id=script", model=net, data=data)
"""
PEOPLE = "email,age,spend,left\n" + "".join(
    f"PLANTED{row}@example.invalid,{20 + row % 50},{row * 37 % 100},{'yes' if row % 3 else 'no'}\n"
    for row in range(300)
)


def unpacked(name, content):
    """The bytes, and those of everything that is compressed in them."""
    yield name, content
    if content.startswith(b"\x1f\x8b"):
        yield from unpacked(name, gzip.decompress(content))
    elif content[257:262] == b"ustar":
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                yield from unpacked(f"{name}/{member.name}", archive.extractfile(member).read())
    elif content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for member in archive.namelist():
                yield from unpacked(f"{name}/{member}", archive.read(member))


def leaks(*folders):
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    return {
        name: sorted(set(found))[:3]
        for file in files
        for name, content in unpacked(str(file), file.read_bytes())
        if (found := re.findall(rb"PLANTED\w*", content))
    }


@pytest.mark.slow
def test_nothing_planted_reaches_the_server_or_an_archive(project, server, tmp_path_factory):
    def git(*words):
        command = ["git", "-c", "user.name=me", "-c", "user.email=me@example.invalid", *words]
        subprocess.run(command, cwd=project.path, check=True, capture_output=True)

    project.write("mine.py", 'OLD_TOKEN = "PLANTED09committed"\n')
    project.write("other.py", "")
    git("init")
    git("add", ".")
    git("commit", "-m", "Start")
    files = {
        "mine.py": MINE,
        "train.py": SCRIPT,
        "other.py": 'ROWS = ["PLANTED10 in a file that no run uses"]',
        "db.ini": "[db]\npwd = PLANTED11ini",
        "headers.json": '{"x-api-key": "PLANTED12json"}',
        "vocab.txt": "a b",
        "people.csv": PEOPLE,
        "big.csv": 120 * PEOPLE,
    }
    for name, text in files.items():
        project.write(name, text).chmod(0o600)
    env = {"MLFLOW_TRACKING_URI": server.uri, "SERVICE_TOKEN": "PLANTED04environment"}
    own = ("data=custom", "data._target_=mine.data", "model=custom", "model._target_=mine.net")
    table = ("data=csv", "data.path=people.csv", "data.target=left", "train.epochs=1")
    typed = (
        'data.conn="Server=db;Uid=bob;Pwd=PLANTED13connection"',
        "data.db_pass=PLANTED14setting",
        "tracking.tags.api_key=PLANTED15tag",
    )
    more = ("data.login=PLANTED04environment", "train.epochs=1", "tracking.files=[vocab.txt]")
    said = project(*own, *typed, *more, "id=own", "tracking.register=served", env=env).err
    assert "Not sent to MLflow: big.csv, db.ini, headers.json, people.csv." in said
    assert re.search(r"withheld from MLflow: .*data.db_pass.*mine.py \(line 7, 8, 9, 10", said)
    project(*table, "id=table", env=env)
    project(*table, "id=paused", "train.stop_at=2", env=env)
    hook = ("hooks.bad._target_=mine.hook", "hooks.bad.fails=false,true")
    sweep = project.start("-m", *table, *hook, "id=swept", env=env).wait()
    assert "could not convert string to float: 'PLANTED0@" in sweep.err
    script = [sys.executable, "train.py", "--password", "PLANTED16flag"]
    importable = {"PYTHONPATH": str(ROOT)}
    subprocess.run(script, cwd=project.path, env=os.environ | env | importable, check=True)
    exports = tmp_path_factory.mktemp("exports")
    for id in ("own", "table"):
        project("export", id, "--output", exports / f"{id}.tar.gz", env=env)

    client = server.client()
    statuses = {run.data.tags["trialrun.id"]: run.info.status for run in mlflow_runs(client)}
    assert statuses.keys() == {"own", "table", "paused", "script", "swept", "swept/0", "swept/1"}
    assert (statuses["own"], statuses["swept/1"]) == ("FINISHED", "FAILED")
    assert leaks(server.folder, exports) == {}
    sent = {file.name for file in server.folder.rglob("*")}
    assert {
        "mine.py",
        "vocab.txt",
        "uncommitted.diff",
        "model.keras",
        "0.npz",
        "trials.csv",
    } <= sent
    plots = {name for name in sent if name.endswith(".png")}
    assert plots == {"curves.png", "updates.png", "confusion_matrix.png"}

    kept = leaks(project.home)
    assert any(name.endswith("model.keras/config.json") for name in kept)
    run = project.run("table").path
    assert str(run / "worst_mistakes.csv") in kept
    private = [run / "worst_mistakes.csv", run / "pictures/worst_mistakes.png"]
    private += [
        name for name in kept if name.endswith((".csv", ".log", ".py")) and "trials.csv" not in name
    ]
    assert {name for name in private if stat.S_IMODE(os.stat(name).st_mode) != 0o600} == set()

    elsewhere = Project(tmp_path_factory.mktemp("elsewhere"))
    (found,) = mlflow_runs(client, id="own")
    again = ("rerun", found.info.run_id, "--trust", "data.conn=a", "data.db_pass=b", "id=again")
    needs = elsewhere(*again, env=env, code=2).err
    digest = hashlib.sha256(PEOPLE.encode()).hexdigest()
    assert f"people.csv (SHA-256 {digest[:12]})" in needs
    assert all(name in needs for name in ("big.csv", "db.ini", "mine.py (a secret is masked"))
    assert "vocab.txt" not in needs
    withheld = json.loads((elsewhere.run("own").path / "withheld.json").read_text())
    assert (withheld["files"]["people.csv"], withheld["files"]["db.ini"]) == (digest, None)
    for name in ("mine.py", "people.csv", "big.csv", "db.ini", "headers.json"):
        shutil.copy(project.path / name, elsewhere.path)
    elsewhere(*again, "tracking.mode=offline", env=env)
    assert elsewhere.run("again").digest == project.run("own").digest
