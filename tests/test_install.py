"""The installed program, in a folder that is not the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.harness import ROOT

pytestmark = pytest.mark.slow

SOURCES = ("runner", "models", "data", "conf", "hydra_plugins")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", "trialrun.py"):
        shutil.copy(ROOT / name, copy)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=copy, check=True
    )
    return next(copy.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """The `trialrun` command of a new environment, which borrows our libraries."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", wheel], check=True)
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/trialrun"


def test_the_wheel_has_every_source_file_and_shadows_nothing(wheel):
    expected = {"trialrun.py"}
    for name in SOURCES:
        prefix = "" if name in ("runner", "hydra_plugins") else "runner/"
        files = [
            *(ROOT / name).rglob("*.py"),
            *(ROOT / name).rglob("*.yaml"),
            *(ROOT / name).rglob("*.html"),
        ]
        expected |= {prefix + str(file.relative_to(ROOT)) for file in files}
    names = {name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
    assert names - {"runner/py.typed"} == expected


def test_the_example_runs_beside_a_users_own_models_and_data_folders(installed, project):
    shutil.copytree(ROOT / "examples/pumps", project.path, dirs_exist_ok=True)
    project.write("data/__init__.py", "raise SystemExit('ours was shadowed')")
    project.write("models/__init__.py", "")
    project.write("models/mlp.py", "def hook(): return lambda report: None")
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [installed, "experiment=pumps", "hooks.mine._target_=models.mlp.hook"]
    done = subprocess.run(
        command, cwd=project.path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
    run = project.run(done.stdout.strip())
    assert run.result["metrics"]["test/accuracy"] > 0.85
    assert all((run.path / "code" / name).exists() for name in ("nets.py", "models/mlp.py"))
    assert len(project.mlflow().search_runs(["1"])) == 1
    rows = project("predict", "last", "today.csv", "--keep", "pump").out.splitlines()
    assert [row.split(",")[1] for row in rows] == ["prediction", "fine", "worn", "blocked"]
