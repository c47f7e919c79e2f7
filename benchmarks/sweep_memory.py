"""The memory of a sweep's parent, and of all its processes, over 300 trials.

python -m benchmarks.sweep_memory
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TRIALS = 300
MARKS = (25, 100, 200, TRIALS)


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        work = [
            "model.widths=[64]",
            "train.steps=200",
            "optimizer.lr=range(0.001,0.076,0.001)",
            "seed=0,1,2,3",
        ]
        command = [sys.executable, "run.py", "-m", f"home={home}", "id=memory", *work]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as sweep:
            parent = psutil.Process(sweep.pid)
            for mark in MARKS:
                while not Path(home, f"digits/memory/trials/{mark - 1}").exists():
                    if sweep.poll() is not None:
                        sys.exit("The sweep ended early.")
                    time.sleep(0.01)
                others = sum(each.memory_info().rss for each in parent.children(recursive=True))
                print(
                    f"trial {mark}: parent {parent.memory_info().rss / 1e6:.0f} MB, its children "
                    f"{others / 1e6:.0f} MB"
                )


if __name__ == "__main__":
    main()
