"""The writes of a trial that its view does not see by itself, and what a resume makes again."""

import ctypes
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from runner.scripts.path_internals import making_again

TRIAL = """
import ctypes, os, subprocess, sys, tempfile
from pathlib import Path
from runner.scripts import files

def write_natively(path):
    return ctypes.CDLL(None).creat(os.fsencode(path), 0o644) >= 0

working = Path.cwd()
{before}
with files.guarding(working / "runs", [working / "logs"]):
    with files.writing_into(working / "runs/0/outputs", working):
{body}
"""
HAS_LANDLOCK = sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, 0, 1) >= 2


@pytest.fixture
def working(tmp_path, monkeypatch):
    for name in ("project/runs/0", "project/logs", "tmp"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("project/notes.txt", "project/logs/a.txt", "far.txt"):
        (tmp_path / name).write_text("user")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def run_trial(body, before=""):
    """In a process of its own, since the guard cannot be lifted."""
    code = TRIAL.format(before=before, body=textwrap.indent(textwrap.dedent(body), " " * 8))
    more = {"PYTHONPATH": str(Path(__file__).parents[2]), "TMPDIR": os.path.abspath("../tmp")}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | more, capture_output=True, text=True).stderr


@pytest.mark.skipif(not HAS_LANDLOCK, reason="needs Landlock")
def test_native_code_cannot_change_the_users_files(working):
    errors = run_trial("""
        for path in ("notes.txt", "logs/a.txt", "logs/new.txt", working.parent / "far.txt"):
            assert not write_natively(path), path
        assert write_natively("new.bin") and write_natively(tempfile.mkdtemp() + "/a")
        assert os.system("sh -c 'rm logs/*' 2>/dev/null; echo 1 > $(echo no)tes.txt") != 0
    """)
    assert "Error" not in errors
    assert [file.read_text() for file in working.parent.rglob("*.txt")] == ["user"] * 3
    assert (working / "runs/0/outputs/new.bin").exists()
    assert not os.listdir(working.parent / "tmp")


def test_without_landlock_a_changed_file_is_named(working):
    before = "files._restrict_writes = lambda rights: False"
    assert not run_trial("Path('logs/a.txt').write_text('own')", before)
    (working / "runs/0/outputs/logs/a.txt").unlink()
    assert f"{working}/logs/a.txt was changed" in run_trial("write_natively('logs/a.txt')", before)


def test_commands_and_child_pythons_write_into_the_view(working):
    with open("large.bin", "wb") as file:
        file.truncate(70 << 20)
    (working / "prep.py").write_text(
        "import sys; assert 'numpy' not in sys.modules\n"
        f"for name in ('notes.txt', '{working.parent}/far.txt'): open(name, 'a').write('!')"
    )
    assert not run_trial("""
        subprocess.run([sys.executable, "prep.py"], check=True)
        assert (working.parent / "far.txt").read_text() == "user!"
        os.system(f"cp notes.txt large.bin; mkdir {working.parent}/new")
        os.system(f"sed /^x/d large.bin > {working.parent}/new/copy")
        assert (working.parent / "new/copy").read_text() == "user!"
    """)
    assert os.path.getsize("large.bin") == 70 << 20
    assert (working / "notes.txt").read_text() == (working.parent / "far.txt").read_text() == "user"
    assert not (working.parent / "new").exists()
    assert (working / "runs/0/outputs/large.bin").read_text() == "user!"


def test_a_resume_gets_past_only_what_the_run_made(working):
    for start in ("first", "second", "third"):
        with making_again(working / "runs/0"):
            os.makedirs("out/deep")
            Path("plots").mkdir()
            with open("out/a.txt", "x") as file:
                file.write(start)
            for refused in (lambda: os.mkdir("plots"), lambda: os.mkdir("logs")):
                with pytest.raises(FileExistsError):
                    refused()
            with pytest.raises(FileExistsError):
                Path("notes.txt").open("x").close()
        assert Path("out/a.txt").read_text() == start
