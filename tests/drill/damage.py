"""Each stored file in turn is cut short, or has a bit flipped, and then every command is tried."""

import random
import shutil
import traceback
from collections import Counter

from tests.drill.instrumented import BROKEN
from tests.harness import TINY, Project, Run

_QUIET = (*TINY, "name=digits", "id=hurt", "diagnostics.pictures=false", "checkpoint.every=15")
_PAUSE = "train.stop_at=40"
_RESUME = ("resume", "hurt", "train.stop_at=null", "tracking.mode=offline")
SUBJECTS = {
    "a paused run": (*_QUIET, _PAUSE),
    "a finished run": (*_QUIET, "diagnostics.histograms=true", "diagnostics.every=60"),
    "a paused sweep": ("-m", *_QUIET, _PAUSE, "optimizer.lr=0.01,0.03", "sweep.workers=1"),
}


def cut_short(file, draws):
    file.write_bytes(file.read_bytes()[: draws.randrange(file.stat().st_size)])


def flip_a_bit(file, draws):
    content = bytearray(file.read_bytes())
    content[draws.randrange(len(content))] ^= 1 << draws.randrange(8)
    file.write_bytes(content)


def digests(project):
    runs = project.swept("hurt").trials or [Run(project.home / "digits/hurt")]
    return [(run.result["status"], run.digest) for run in runs]


def drill(folder, seed, report=print):
    """How many damaged homes went on to the same bits, and how many were refused by name."""
    draws, outcomes = random.Random(seed), Counter()
    for number, (subject, words) in enumerate(SUBJECTS.items()):
        project, intact = Project(folder / f"damage{number}"), folder / f"intact{number}"
        project.path.mkdir()
        project(*words)
        shutil.copytree(project.home, intact)
        project(*_RESUME)
        expected = digests(project)
        for name in _stored(intact):
            for harm in (cut_short, flip_a_bit):
                shutil.rmtree(project.home)
                shutil.copytree(intact, project.home)
                harm(project.home / name, draws)
                try:
                    outcome = _try_everything(project, name, expected)
                except AssertionError:
                    report(traceback.format_exc())
                    outcome = BROKEN
                outcomes[outcome] += 1
                report(f"{subject}, {name}, {harm.__name__}: {outcome}")
    return outcomes


def _stored(home):
    """One file of each kind: the newest of the checkpoints, and the last trial's."""
    files = sorted([*home.glob("digits/**/*"), home / "mlflow.db"])
    names = (file.relative_to(home) for file in files if file.is_file() and file.stat().st_size)
    return list(
        {str(name).translate(dict.fromkeys(b"0123456789")): name for name in names}.values()
    )


def _try_everything(project, name, expected):
    def attempt(*words):
        done = project.start(*words).wait()
        assert "Traceback" not in done.err, (name, words, done.err)
        assert done.code == 0 or name.name in done.err, (name, words, done.err)
        return done

    assert attempt("runs").code == 0
    attempt("show", "hurt")
    attempt("sync")
    if name.suffix == ".keras" or name.name == "signature.json":
        attempt("evaluate", project.home / name.parent)
    if attempt(*_RESUME).code:
        assert attempt("delete", "hurt", "--yes").code == 0
        return "refused"
    assert digests(project) == expected, name
    if name.suffix == ".keras" or name.name == "signature.json":
        project("evaluate", project.home / name.parent)
    return "same bits"
