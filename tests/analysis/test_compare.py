"""What differs between runs, and whether their scores do."""

import math
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats

from runner.analysis.comparison import Comparison, Jackknife
from runner.store.folder import Folder

NET = """
import keras

def net(spec):
    inputs = keras.Input(spec.input_shape)
    hidden = keras.layers.Dense(%d, "relu")(keras.layers.Flatten()(inputs))
    return keras.Model(inputs, keras.layers.Dense(spec.outputs)(hidden))
"""
OWN = ("model=custom", "model._target_=nets.net", "train.steps=60")


@pytest.fixture(scope="module")
def pair(shared_project):
    shared_project.write("nets.py", NET % 32)
    shared_project.train(*OWN, "id=wide", "optimizer.lr=0.01")
    shared_project.write("nets.py", NET % 1)
    shared_project.train(*OWN, "id=thin", "optimizer.lr=0.02", "name=other", "checkpoint.keep=2")
    return shared_project


@pytest.mark.slow
def test_just_the_setting_and_the_line_differ_and_a_crippled_model_is_worse(pair):
    found = pair("compare", "wide", "thin", "--json").json
    assert found["settings"] == {"optimizer.lr": [0.01, 0.02]}
    assert found["data"] == found["versions"] == {}
    (edit,) = found["code"]
    changed = [line for line in edit["diff"].splitlines()[2:] if line[0] in "+-"]
    assert [line[0] + line[line.index("Dense") :].partition(",")[0] for line in changed] == [
        "-Dense(32",
        "+Dense(1",
    ]
    intervals = {interval["metric"]: interval for interval in found["intervals"]}
    for metric, interval in intervals.items():
        wide, thin = found["scores"][metric]
        assert interval["difference"] == pytest.approx(thin - wide, abs=1e-5)
    assert intervals["val/loss"]["low"] > 0 > intervals["val/accuracy"]["high"]


@pytest.mark.slow
def test_the_page_has_the_tables_the_code_and_the_curves(pair):
    done = pair("compare", "wide", "thin", "--no-interval", "--output", "out/page.html")
    assert "optimizer.lr 0.01 0.02" in " ".join(done.out.split())
    assert "No difference in: data, versions." in done.out
    page = (pair.path / "out/page.html").read_text()
    assert "Dense(1, &#34;relu&#34;)" in page
    assert page.count("<img") == 4


@pytest.mark.slow
def test_other_examples_or_another_loss_give_no_interval(pair, project):
    shutil.copytree(pair.home, project.home)
    project("rerun", "wide", "id=resplit", "data.split_seed=1")
    project("rerun", "wide", "id=smooth", "task.label_smoothing=0.1")
    found = project("compare", "wide", "resplit", "smooth", "--json").json
    assert [(each["run"], each["metric"]) for each in found["intervals"]] == [
        ("smooth", "val/accuracy")
    ]
    assert "resplit has no interval" in found["notes"][0]


def test_runs_that_a_release_stored_are_compared(old_home):
    found = old_home("compare", "finished", "paused", "--no-interval", "--json").json
    assert "train.stop_at" in found["settings"]
    assert found["scores"]["val/loss"][0] == old_home.run("finished").result["best"]["value"]


@pytest.mark.parametrize(
    ("changes", "is_same"),
    [
        ({"task.target_transform": "log"}, False),
        ({"task.target_transform": None, "task.metrics": ["auc"], "task.threshold": 0.3}, True),
    ],
)
def test_losses_are_compared_only_if_they_measure_the_same(old_home, changes, is_same):
    first, other = (Folder(old_home.home / "digits" / id) for id in ("finished", "paused"))
    other.write_config(other.config().with_values(changes))
    assert Comparison([first, other]).has_same_loss(1) == is_same


@dataclass
class Losses:
    values: np.ndarray

    def __len__(self):
        return len(self.values)

    def partition(self, most, in_blocks):
        return np.array_split(np.arange(len(self)), min(most, len(self)))

    def take(self, rows):
        return Losses(self.values[rows])

    def scores(self):
        return {"loss": self.values.mean(), "undefined": math.nan}


def test_for_a_mean_the_interval_is_the_paired_t_tests():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 30))
    (interval,) = Jackknife.of(Losses(ours)).minus(Jackknife.of(Losses(theirs)))
    expected = stats.ttest_rel(ours, theirs).confidence_interval()
    assert (interval.low, interval.high) == pytest.approx(tuple(expected))
