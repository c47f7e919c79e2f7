"""The whole drill. If a promise is broken, it exits with 1 and leaves its folder to look at."""

import argparse
import os
import shutil
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import tests.conftest  # noqa: F401 (It prepares the environment.)
from tests.drill import damage, disks, machines
from tests.drill.instrumented import BROKEN
from tests.drill.kills import Drill

PARTS = ("kills", "damage", "disks", "machines")


def main():
    parser = argparse.ArgumentParser("python -m tests.drill", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--only", choices=PARTS, action="append")
    arguments = parser.parse_args()
    parts, seed = arguments.only or PARTS, arguments.seed
    folder, report = Path(tempfile.mkdtemp(prefix="drill-")), partial(print, file=sys.stderr)
    report(f"Seed {seed}, in {folder}")
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    found = {}
    if "kills" in parts:
        drill = Drill(folder, seed, report)
        try:
            drill.run(arguments.kills)
        finally:
            drill.project.close()
        for place, title in enumerate(("Kills by subject", "By moment", "In a resume")):
            found[title] = Counter(key[place] for key in drill.kills.elements())
        found["Endings"] = drill.endings
    if "damage" in parts:
        found["Damaged files"] = damage.drill(folder, seed, report)
    if "disks" in parts:
        found["Full disks"] = disks.drill(folder, seed, 10, report)
    if "machines" in parts:
        found["Lost machines"] = machines.drill(folder, seed, 10, report)
    for title, counts in found.items():
        print(f"{title}: {', '.join(f'{key} {count}' for key, count in counts.most_common())}")
    if any(counts[BROKEN] for counts in found.values()):
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
