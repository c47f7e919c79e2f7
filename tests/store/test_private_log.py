"""Only its owner can read a run's log, which must not keep a colleague from resuming."""

import subprocess
import sys

AS_A_COLLEAGUE = """
import os, pathlib
from runner.utils.terminal import capture_noise, say

with capture_noise() as capture:
    os.chdir({folder!r})
    if os.getuid() == 0:  # Nothing is closed to root.
        os.setuid(65534)
    capture.move_to(pathlib.Path("run.log"))
    say("second start")
"""


def test_a_colleagues_log_is_set_aside(tmp_path):
    tmp_path.chmod(0o777)
    (tmp_path / "run.log").write_text("first start")
    (tmp_path / "run.log").chmod(0)
    subprocess.run([sys.executable, "-c", AS_A_COLLEAGUE.format(folder=str(tmp_path))], check=True)
    (earlier,) = tmp_path.glob("run-until-*.log")
    earlier.chmod(0o600)
    assert earlier.read_text() == "first start"
    assert "second start" in (tmp_path / "run.log").read_text()
