"""What the drill kills. To add a subject, give it a line in `SUBJECTS`, and its files below."""

import shutil

from tests.harness import ROOT
from tests.workloads import LEARNERS, WORKLOADS, write_data

BUDGET = 5

_MLP = ("model.widths=[16]", "train.steps=120", "train.eval_every=30", "train.log_every=10")
_SWEEP = ("-m", *_MLP, "sweep.workers=2", "checkpoint.every=50")
_SEARCH = (*_SWEEP, f"sweep.trials={BUDGET}", "optimizer.lr=tag(log,interval(1e-4,1e-1))")
# With one worker, a search draws, pauses and promotes the same trials however it is killed.
_PROMOTING = (
    *("-m", *_MLP, "train.eval_every=15", "checkpoint.every=20", "sweep.workers=1"),
    *("sweep=tpe", "sweep.random_trials=3", "sweep.prune=asha", "model.dropout=0.1"),
)
_OWN_DATA = ("data=custom", "data.test_fraction=0", "train.epochs=6", "checkpoint.every=5")
_OWN_STEP = (*_OWN_DATA, "data._target_=own_steps.unlabelled", "train.batch_size=8", "model=custom")

SUBJECTS = {
    "run": {
        "mlp": (*_MLP, "model.dropout=0.1", "train.ema=0.9", "decay=cosine", "checkpoint.every=13"),
        "plateau": (*_MLP, "decay=plateau", "optimizer.lr=0.2", "checkpoint.every=17"),
    },
    "workload": {name: (*words, "checkpoint.every=5") for name, words in WORKLOADS.items()},
    "grid": {"grid": (*_SWEEP, "optimizer.lr=0.01,0.03", "seed=0,1")},
    "live pipeline": {
        name: (*_OWN_DATA, f"data._target_=pipelines.{name}", "model.widths=[16]")
        for name in ("augmented", "generated")
    },
    "learner": {name: (*words, "checkpoint.every=5") for name, words in LEARNERS.items()},
    "own step": {name: (*_OWN_STEP, f"model._target_=own_steps.{name}") for name in ("gan", "vae")},
    "promotions": {
        "promoted": (*_PROMOTING, "sweep.trials=7"),
        "promoted with seeds": (*_PROMOTING, "sweep.trials=4", "seed=0,1"),
    },
    "script": {"two stages": ("two_stages.py", "checkpoint.every=7")},
    "ensemble": {"ensemble": ("ensemble", "swept", "tracking.mode=live")},
    "refit": {"refit": ("refit", "swept", "tracking.mode=live", "checkpoint.every=13")},
    "search": {
        "tpe": (*_SEARCH, "sweep=tpe", "sweep.random_trials=2"),
        "asha": (*_SEARCH, "sweep=random", "sweep.prune=asha"),
    },
}
"""Commands by kind and name. A `search` must keep its budget, and any other its bits."""

FROM_A_SWEEP = {"ensemble", "refit"}
SOURCE = (*_SWEEP, "id=swept", "tracking.mode=offline", "optimizer.lr=0.03,0.1", "decay=cosine")
"""The sweep that those kinds find in their home. It is not killed."""

TURNS = (*SUBJECTS, "workload")
"""The kinds take turns in this order. The workloads are many, so they get two."""
WITHOUT_EXPORTS = {"own step"}
"""The kinds whose models cannot be exported as a Keras file."""

_MODULES = ("tests/drill/pipelines.py", "tests/drill/two_stages.py", "tests/training/own_steps.py")


def write_files(folder):
    """The data and the code that the subjects name."""
    write_data(folder)
    for module in _MODULES:
        shutil.copy(ROOT / module, folder)
