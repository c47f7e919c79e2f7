"""A script on the command line: its mistakes, its listed settings, and when its result is stale."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

QUIET = ("tracking.mode=offline", "diagnostics.pictures=false")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian.py"], "Did you mean train.py?"),
        (["train"], "Did you mean train.py?"),
        (["broken.py"], "broken.py, line 2 is not valid Python"),
        (["train.py", "--units", "3"], "after --"),
        (["-m", "train.py", "script.UNITS=1,a"], "script.UNITS=a is not allowed"),
    ],
)
def test_a_mistake_makes_no_folder(project, words, message):
    project.write("train.py", "UNITS = 4")
    project.write("broken.py", "UNITS = 4\nreturn UNITS")
    assert message in project(*words, code=2).err
    assert not project.home.exists()


def test_cfg_lists_its_settings(project):
    project.write("train.py", "SIZES = (4, 2)\nTEXT = 'it\\'s a, b\\n'\nWEIGHTS = {0: 1.5}")
    shown = yaml.safe_load(project("--cfg", "job", "train.py", "script.SIZES=[3]", "--", "-m").out)
    assert shown["script"] == {
        "_file_": "train.py",
        "_folder_": str(project.path),
        "_args_": ["-m"],
        "SIZES": [3],
        "TEXT": "it's a, b\n",
        "WEIGHTS": {"0": 1.5},
    }


@pytest.mark.slow
def test_its_data_and_code_make_it_stale_but_not_its_outputs(project):
    project.write("src/numbers.csv", "1")
    project.write("logs/earlier.txt", "")
    project.write("last.txt", "")
    project.write("src/own_scale.py", "FACTOR = 2")
    project.write(
        "src/train.py",
        """
        import sys
        from pathlib import Path
        import tensorflow as tf
        from absl import app
        from own_scale import FACTOR
        LOGS, LAST, SHIFT = "logs", "last.txt", 0
        def main(_):
            value = int((Path(__file__).parent / "numbers.csv").read_text()) * FACTOR + SHIFT
            tf.io.write_file(f"{LOGS}/{value}", "")
            Path(LAST).write_text(str(value))
            print(value)
        app.run(main)
        """,
    )
    command = ("src/train.py", "id=a", *QUIET)
    assert project(*command).out.split() == ["a", "2"]
    assert "nothing left" in project(*command).err
    project.write("src/own_scale.py", "FACTOR = 3")
    assert "own_scale.py has changed" in project(*command, code=2).err
    assert project("rerun", "a", "id=b", "script.SHIFT=10").out.split() == ["b", "12"]
    assert project("rerun", "a", "id=c", "--current-code").out.split() == ["c", "3"]
    project.write("src/own_scale.py", "FACTOR = 2")
    project.write("src/numbers.csv", "10")
    assert "src/numbers.csv has changed" in project(*command, code=2).err


@pytest.mark.slow
def test_it_runs_from_python_too(project):
    project.write("train.py", "import sys\nSIZE = 1\nloss = SIZE * len(sys.argv)")
    call = f"train.py script.SIZE=3 objective.metric=script/loss {' '.join(QUIET)} -- one"
    project.write("call.py", f"import trialrun\nprint(trialrun.run({call!r}).best.value)")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    printed = subprocess.check_output(
        [sys.executable, "call.py"], cwd=project.path, env=environment
    )
    assert float(printed) == 6
