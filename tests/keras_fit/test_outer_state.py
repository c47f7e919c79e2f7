"""What callbacks change around themselves, and the files that they write, across a resume."""

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from runner.keras_fit.callback_files import CallbackFiles
from runner.keras_fit.callback_state import CallbackState
from runner.keras_fit.outer_state import OuterState
from runner.scripts.path_internals import announcing_writes
from runner.store.archive import decode, encode, write_state
from runner.store.copies import COPIES, Copies
from runner.store.folder import Folder
from runner.store.inputs import noting_writes

START = """
import argparse, collections, functools, io, logging, random, types
import keras, numpy as np, pandas as pd, tensorflow as tf
from absl.flags import FLAGS

def dense():
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])

model = dense()

class Mine(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        act(self)

callback = Mine()
"""
COUNT = "n = 0\ndef count(*_):\n global n; n += 1\n"
# The script's lines, and an expression for all that they change.
RESTORED = {
    "a global": (COUNT + "act = count", "n"),
    "an attribute's namesake": ("n = 0\ndef act(self):\n global n; n += 1; self.n = 1", "n"),
    "only assigned": ("def act(_):\n global n; n = tf.constant(2)", "int(n.numpy())"),
    "a nonlocal": (
        "def make():\n n = 0\n def act(_):\n  nonlocal n; n += 1\n return act, lambda: n\n"
        "act, read = make()",
        "read()",
    ),
    "an array": ("a = np.zeros((3, 2)); b = a[:, 0]\ndef act(_): b[1] += 1", "a.tolist()"),
    "nested": ("a = []; d = {'k': [a]}\ndef act(_): d['k'][0].append(1)", "a, d"),
    "a counter": ("c = collections.Counter(a=1)\ndef act(_): c['a'] += 2", "c"),
    "a model": (
        "t = dense()\ndef act(_):\n t.set_weights([w + 1 for w in t.get_weights()])\n"
        " t.layers[0].trainable = False",
        "t.get_weights(), t.layers[0].trainable",
    ),
    "the model's attribute": ("model.n = 0\ndef act(_): model.n += 1", "model.n"),
    "a class": ("class C: n = 0\ndef act(_): C.n += 1", "C.n"),
    "an object": (
        "class C:\n n = 0\n def add(self): self.n += 1\nc = C()\ndef act(_): c.add()",
        "c.n",
    ),
    "flags": ("a = argparse.Namespace(n=1)\ndef act(_): a.n *= 2", "a"),
    "a default": ("def act(_, seen=[]): seen.append(1)", "act.__defaults__"),
    "a bound method": ("a = []; add = a.append\ndef act(_): add(1)", "a"),
    "a passed function": (
        COUNT + "callback.f = functools.partial(count, 1)\ndef act(self): self.f()",
        "n",
    ),
    "a passed array": ("a = callback.a = np.zeros(2)\ndef act(self): self.a += 1", "a"),
    "generators": (
        "a, b, c = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)\n"
        "def act(_): a.random(), b.rand(), c.random()",
        "a.random(), b.rand(), c.random()",
    ),
    "one list in three places": (
        "a, b = [], []\ndef act(self):\n"
        " if not a: self.r = []; a.append(self.r); b.extend([[]] * 2)\n"
        " self.r.append(1); b[0].append(2)",
        "a, b",
    ),
}


class Start:
    def __init__(self, lines, path):
        self.names = {"__name__": "__main__"}
        exec(START + lines, self.names)
        self.callback, model = self.names["callback"], self.names["model"]
        self.own = CallbackState(self.callback, model)
        self.outer = OuterState({"mine": self.callback}, model, Copies(Folder(path)))

    def end_epoch(self):
        self.callback.on_epoch_end(0)
        self.outer.note_call()
        return decode(encode({"own": self.own.get(), "outer": self.outer.get()}), "state")


@pytest.mark.parametrize("case", RESTORED)
def test_a_change_around_a_callback_comes_back(tmp_path, case):
    lines, expression = RESTORED[case]
    whole, resumed = Start(lines, tmp_path), Start(lines, tmp_path)
    state = whole.end_epoch()
    assert resumed.outer.find_lost(state["outer"]) == []
    resumed.own.set(state["own"])
    resumed.outer.set(state["outer"])
    for _ in range(2):
        assert repr(eval(expression, resumed.names)) == repr(eval(expression, whole.names))
        whole.end_epoch(), resumed.end_epoch()


@pytest.mark.parametrize(
    "lines",
    [
        "x = pd.DataFrame({'a': [1]})\ndef act(_): x.loc[0, 'a'] = 2",
        "x = (n for n in range(9))\ndef act(_): next(x)",
        "x = io.StringIO()\ndef act(_): x.write('a')",
        "def act(_):\n global x; x = object()",
        "x = [[] for _ in range(10_001)]\ndef act(_): x[5].append(1)",
    ],
)
def test_a_change_that_cannot_be_stored_is_lost(tmp_path, lines):
    state = Start(lines, tmp_path).end_epoch()
    assert Start(lines, tmp_path).outer.find_lost(state["outer"]) == ["x"]


def test_what_is_only_read_is_neither_stored_nor_lost(tmp_path):
    lines = """
x, table, other = np.ones((400_000, 1)), pd.DataFrame({"a": [1, 2]}), dense()
data, log = tf.data.Dataset.range(3), logging.getLogger("mine")
def act(_):
    log.debug("%s", (other(x[:2]), model(x[:2]), table["a"].mean(), list(data), "a" in FLAGS))
"""
    start = Start(lines, tmp_path)
    assert start.end_epoch()["outer"] == {"copy": None, "kept": [], "lost": []}
    start.names["x"][-1] = 2
    assert start.end_epoch()["outer"]["kept"] == ["x"]


def test_values_stay_out_of_the_state_and_are_lost_elsewhere(tmp_path):
    lines = "found = {}\ndef act(_): found['hunter2'] = 'hunter2'"
    state = Start(lines, tmp_path / "here").end_epoch()
    assert b"hunter2" not in encode(state)
    elsewhere = Start(lines, tmp_path / "elsewhere")
    assert elsewhere.outer.find_lost(state["outer"]) == ["found"]
    forged = state["outer"] | {"copy": f"../../../here/{COPIES}/{state['outer']['copy']}"}
    elsewhere.outer.set(forged)
    elsewhere.own.set(state["own"] | {"changed": {"found": 1, "outer found": 1}})
    assert elsewhere.names["found"] == {}


def test_files_come_back_from_their_copies(tmp_path):
    def start(run, folder="1"):
        saving = keras.callbacks.ModelCheckpoint(tmp_path / folder / "at-{epoch:02d}.keras")
        return CallbackFiles({"saving": saving}, Copies(Folder(tmp_path / run)))

    def names():
        return {file.name for file in (tmp_path / "2").iterdir()}

    (out := tmp_path / "1").mkdir()
    (out / "only read").write_text("data")
    first, file = start("here"), out / "at-01.keras"
    with announcing_writes(), noting_writes(first.note):
        file.write_text("fold 1")
        (out / "only read").open("r+").close()
        (out / "events.out.tfevents.1").write_text("curves")
        np.save(out / "a.npy", 1)
        h5py.File(out / "b.h5", "w").close()
        tf.train.Checkpoint(x=tf.Variable(1)).write(str(out / "c"))
    state = first.get()
    file.write_text("fold 2")
    assert start("elsewhere").set(state) == ["the files that callbacks wrote are lost"]
    with file.open("ab"):
        assert "cannot be put back" in start("here").set(state)[0]
    assert (start("here").set(state), file.read_text()) == ([], "fold 1")
    assert start("here", "2").set(state) == []
    assert names() == {"at-01.keras", "a.npy", "b.h5", "c.index", "c.data-00000-of-00001"}


def test_only_the_copies_that_something_names_are_kept(tmp_path):
    copies = Copies(Folder(tmp_path))
    ended, present, _ = (copies.add_state({"n": np.zeros(1)}) for _ in range(3))
    write_state(tmp_path / "stages/1.npz", {"callbacks": {"copies": [ended]}})
    copies.remove_unused([present])
    assert {copy.name for copy in (tmp_path / COPIES).iterdir()} == {ended, present}
