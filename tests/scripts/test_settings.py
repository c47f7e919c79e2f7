"""A script's own settings, from its source through a config to the stored copy as it runs."""

import json
import os
import shlex
import sys
from types import SimpleNamespace

import pytest

from runner.config.compose import Composer
from runner.config.config import Config, single_run
from runner.config.overrides import parse_overrides
from runner.config.script import take_script
from runner.errors import ConfigError, TrialrunError
from runner.scripts.running import execute, format_traceback, open_stored
from runner.sweep.plan import SweepPlan
from runner.sweep.preflight import Preflight
from runner.usercode import user_code
from runner.utils.redaction import redact_values


@pytest.fixture(autouse=True)
def _in_the_project(project, monkeypatch):
    monkeypatch.chdir(project.path)


@pytest.fixture
def stored(tmp_path_factory):
    """Composes a command and stores its code. The result's `run` executes that."""

    def store(command):
        script, words = take_script(shlex.split(command))
        config, code = single_run(Composer(None, script), words), tmp_path_factory.mktemp("code")
        user_code.snapshot([config.tree], code)

        def run(*changes):
            amended = Config.new(Composer().amend(config.tree, parse_overrides(changes)))
            return SimpleNamespace(**execute(code, amended.settings.script))

        return SimpleNamespace(
            config=config, code=code, values=config.settings.script.values, run=run
        )

    return store


def plan_of(command):
    script, words = take_script(shlex.split(command))
    return SweepPlan.compose(Composer(None, script), parse_overrides(words, sweeping=True))


def trials_of(plan):
    points = Preflight.of(plan).points
    return [plan.trial_config(point, plan.repeats[0]).settings.script for point in points]


CONSTANTS = """
    UNITS = 2**5
    rate: float = 1
    SHIFT, NAME = -0.5, "relu"
    SHAPE = (8,
             8)
    LIMIT = None
    DROPOUT = 0
    drop_path = 0.1
    WEIGHTS = {0: 1.0, 1: 3.0}
    BANNER = "*** results: ${seed} ***"
    WIDE = UNITS * 2
    class CFG:
        depth = 3
    losses = []
    total = 0
    for step in range(3):
        total += step
    calls = 0
    def count():
        global calls
        calls += 1
    epochs = 2
    first = epochs
    epochs = 1
    if __name__ == "__main__":
        FAST = False
"""


def test_literals_are_settings_and_counters_are_not(project, stored):
    project.write("train.py", CONSTANTS)
    assert stored("train.py").values == {
        "UNITS": 32,
        "rate": 1.0,
        "SHIFT": -0.5,
        "NAME": "relu",
        "SHAPE": [8, 8],
        "LIMIT": None,
        "DROPOUT": 0,
        "drop_path": 0.1,
        "WEIGHTS": {"0": 1.0, "1": 3.0},
        "BANNER": None,
        "CFG": {"depth": 3},
        "epochs": None,
        "FAST": False,
    }


def test_constants_take_typed_values_and_others_follow(project, stored):
    project.write("train.py", CONSTANTS)
    script = stored("train.py script.UNITS=4 script.SHAPE=[1,2,3] script.drop_path=0.2")
    ran = script.run("script.SHIFT=2", "script.WEIGHTS.1=5", "script.CFG.depth=1")
    assert (ran.WIDE, ran.SHAPE, ran.drop_path, ran.CFG.depth) == (8, (1, 2, 3), 0.2, 1)
    assert (repr(ran.SHIFT), ran.WEIGHTS) == ("2.0", {0: 1.0, 1: 5.0})
    assert (ran.first, ran.epochs, ran.BANNER) == (2, 1, "*** results: ${seed} ***")
    assert ran.count.__code__.co_firstlineno == 19
    ran = script.run("script.epochs=1", "script.DROPOUT=0.5", "script.FAST=true")
    assert (ran.first, ran.epochs, ran.DROPOUT, ran.FAST) == (1, 1, 0.5, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("script.units=3", r"Did you mean script\.UNITS\?"),
        ("script.total=3", "only ever given a literal: UNITS"),
        ("+script.NEW=3", "train.py has no setting script.NEW"),
        ("script.UNITS=0.5", "should be a whole number"),
        ("script.SHAPE=[a]", "each is a whole number"),
        ("script.FAST=1", "true or false"),
        ("script.NAME=1", "should be text"),
        ("model=mlp", "does not apply to a script"),
        ("data.path=a.csv", "does not apply to a script"),
        ("experiment=fashion_mnist", "does not apply to a script"),
    ],
)
def test_mistakes_are_refused(project, stored, words, message):
    project.write("train.py", CONSTANTS)
    with pytest.raises(ConfigError, match=message):
        stored(f"train.py {words}")


def test_parameters_are_its_settings_and_what_was_typed(project, stored):
    project.write("train.py", CONSTANTS)
    config = stored("train.py optimizer.lr=0.1 train.l2=0.5").config
    ours = ("train.", "optimizer", "decay", "model", "data", "task")
    assert {key for key in config.parameters() if key.startswith(ours)} == {
        "optimizer.lr",
        "train.l2",
    }
    assert config.parameters()["script.CFG.depth"] == 3
    assert (config.settings.name, config.settings.train.epochs) == ("train", None)


def test_secrets_stay_in_the_source(project, stored):
    project.write("train.py", 'API_KEY = "q8Zr27LmXw04Tn"\nDB = ["mysql://me:h5Tq92xLp@db/a"]')
    script = stored("train.py")
    script.config.require_secrets()
    assert script.values == {"API_KEY": None, "DB": None}
    assert script.run().API_KEY == "q8Zr27LmXw04Tn"
    masked = Config(redact_values(stored("train.py -- --password j3Kd82nQx").config.tree))
    assert "j3Kd82nQx" not in repr(masked.tree)
    with pytest.raises(ConfigError, match="holds a secret"):
        masked.require_secrets()


ARGPARSE = """
    import argparse, os, pathlib, sys
    BATCH = 32
    def main():
        parser = argparse.ArgumentParser()
        parser.add_argument("source", type=pathlib.Path)
        parser.add_argument("-l", "--learning-rate", dest="lr", type=float, default=1e-3)
        parser.add_argument("--batch-size", type=int, default=BATCH)
        parser.add_argument("--act", choices=["relu", "tanh"], required=True)
        parser.add_argument("--no-shuffle", dest="shuffle", action="store_false")
        parser.add_argument("--widths", type=int, nargs="+", default=[4, 2])
        parser.add_argument("--cuts", type=lambda s: s.split(","), default="a,b")
        parser.add_argument("--jobs", type=int, default=len(os.sep))
        parser.add_argument("--untyped", default=3)
        return parser.parse_args()
    args, argv = main(), sys.argv
"""


def test_argparse_flags_are_set_by_dest_or_after_the_dashes(project, stored):
    project.write("train.py", ARGPARSE)
    script = stored("script.source=in train.py script.BATCH=8 -- --act tanh --widths 1 2 3")
    assert script.values == {
        "BATCH": 8,
        "source": "in",
        "lr": 1e-3,
        "batch_size": 8,
        "act": "tanh",
        "shuffle": True,
        "widths": [1, 2, 3],
        "cuts": "a,b",
        "jobs": None,
        "untyped": 3,
    }
    ran = script.run("script.BATCH=16", "script.shuffle=false", "script.cuts=[c,d]")
    assert vars(ran.args) == {
        "source": ran.pathlib.Path("in"),
        "lr": 1e-3,
        "batch_size": 16,
        "act": "tanh",
        "shuffle": False,
        "widths": [1, 2, 3],
        "cuts": ["c", "d"],
        "jobs": 1,
        "untyped": 3,
    }
    assert ran.argv == ["train.py", "--act", "tanh", "--widths", "1", "2", "3"]
    assert script.run("script.batch_size=32").args.batch_size == 32


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-- in", "script.act is needed"),
        ("script.act=gelu -- in", "one of relu, tanh"),
        ("script.lr=0.1 -- in --act relu -l 0.2", "also given after the --"),
        ("-- in --act relu -l fast", "invalid float value"),
    ],
)
def test_flags_are_checked(project, stored, words, message):
    project.write("train.py", ARGPARSE)
    with pytest.raises(ConfigError, match=message):
        stored(f"train.py {words}")


def test_only_parsers_in_use_count_with_the_words_that_they_parse(project, stored):
    project.write(
        "own_tools.py",
        """
        import argparse
        def options():
            parser = argparse.ArgumentParser()
            parser.add_argument("--depth", type=int, required=True)
            return parser
        def main():
            argparse.ArgumentParser().add_argument("url")
        if __name__ == "__main__":
            main()
        """,
    )
    project.write(
        "train.py",
        """
        from own_tools import options
        def main():
            return options().parse_args(["--depth", "2"]).depth
        depth = main()
        """,
    )
    script = stored("train.py")
    assert (script.values, script.run("script.depth=3").depth) == ({"depth": 2}, 3)


def test_abseil_flags_of_a_module_are_settings_and_it_runs_twice(project, stored):
    project.write(
        "own_options.py",
        """
        from absl import flags
        flags.DEFINE_integer("depth", 2, "")
        flags.DEFINE_enum("act", "relu", ["relu", "tanh"], "")
        flags.DEFINE_list("tags", "a,b", "")
        flags.DEFINE_bool("fast", True, "")
        flags.DEFINE_string("source", None, "")
        flags.mark_flag_as_required("source")
        """,
    )
    project.write(
        "train.py",
        """
        import sys
        from absl import flags
        import own_options
        flags.FLAGS(sys.argv)
        got = [flags.FLAGS[name].value for name in ("depth", "act", "tags", "fast", "source")]
        sys.exit(0)
        """,
    )
    script = stored("train.py script.source=in -- --nofast")
    assert script.run("script.depth=3", "script.tags=[c]").got == [3, "relu", ["c"], False, "in"]
    assert script.run("script.act=tanh").got == [2, "tanh", ["a", "b"], False, "in"]


@pytest.fixture
def hydra_script(project):
    project.write(
        "conf/config.yaml",
        """
        defaults: [_self_, optimizer: adam]
        seed: 7
        net: {units: 4, again: "${net.units}", stamp: "${now:%Y}"}
        """,
    )
    project.write("conf/optimizer/adam.yaml", "rate: 0.1")
    project.write("conf/optimizer/sgd.yaml", "rate: 0.5\nmomentum: 0.9")
    project.write(
        "train.py",
        """
        import hydra
        from omegaconf import OmegaConf
        @hydra.main(version_base=None, config_path="conf", config_name="config")
        def main(cfg):
            global got
            got = OmegaConf.to_container(cfg, resolve=True)
            assert got["net"].pop("stamp").isdigit()
        main()
        """,
    )


@pytest.mark.slow
@pytest.mark.usefixtures("hydra_script")
def test_its_hydra_config_is_stored_and_apart_from_ours(project, stored):
    script = stored("train.py script.optimizer=sgd optimizer=adam -- seed=8")
    assert script.values["net"] == {"units": 4, "again": 4, "stamp": None}
    assert script.config.settings.optimizer.lr == 1e-3
    project.write("conf/optimizer/sgd.yaml", "rate: 0.7\nmomentum: 0.9\nedited: true")
    assert script.run("script.net.units=6", "+script.more=a").got == {
        "seed": 8,
        "net": {"units": 6, "again": 6},
        "optimizer": {"rate": 0.5, "momentum": 0.9},
        "more": "a",
    }
    assert script.run("script.optimizer=adam").got["optimizer"] == {"rate": 0.1}
    edited = user_code.edited_since([script.config.tree], script.code)
    assert edited == ["hydra-config/optimizer/sgd.yaml"]


@pytest.mark.slow
@pytest.mark.usefixtures("hydra_script")
def test_its_hydra_groups_are_swept():
    plan = plan_of("train.py script.optimizer=adam,sgd script.optimizer.momentum=0.1,0.2")
    assert [trial.values["optimizer"] for trial in trials_of(plan)] == [
        {"rate": 0.1},
        {"rate": 0.5, "momentum": 0.1},
        {"rate": 0.5, "momentum": 0.2},
    ]
    plan = plan_of("train.py script.net.units=1,2")
    plan = plan.amend(Composer(), parse_overrides(["script.optimizer=sgd"], sweeping=True))
    assert [trial.groups for trial in trials_of(plan)] == [{"optimizer": "sgd"}] * 2


def test_a_structured_hydra_config_is_read(project, stored):
    project.write(
        "train.py",
        """
        from dataclasses import dataclass
        import hydra
        from hydra.core.config_store import ConfigStore
        @dataclass
        class Config:
            units: int = 4
        ConfigStore.instance().store(name="config", node=Config)
        @hydra.main(version_base=None, config_name="config")
        def main(cfg):
            global got
            got = cfg.units
        main()
        """,
    )
    script = stored("train.py script.units=5")
    assert (script.values, script.run().got) == ({"units": 5}, 5)


def test_an_interval_has_the_type_of_its_setting(project):
    project.write("train.py", CONSTANTS)
    plan = plan_of(
        "train.py sweep=tpe 'script.UNITS=tag(log,interval(2,9))' script.rate='interval(1,2)'"
    )
    assert plan.axes["script.UNITS"].dimension.size == 8
    assert 1.5 in plan.axes["script.rate"].dimension
    assert list(plan_of("train.py sweep=tpe").axes) == ["optimizer.lr"]


def test_the_stored_copy_runs_in_the_originals_place(project, stored):
    project.write("src/own_parts/__init__.py", "")
    project.write("src/own_parts/paths.py", "HERE = __file__\ndef fail():\n    return 1 / 0")
    project.write(
        "src/train.py",
        """
        import atexit, inspect, os, pickle, sys
        sys.path.insert(0, os.path.dirname(__file__))
        from own_parts import paths
        FAIL = False
        os.environ["KERAS_BACKEND"] = "jax"
        class Own:
            pass
        copy, source, ended = pickle.loads(pickle.dumps(Own())), inspect.getsource(Own), []
        atexit.register(ended.append, True)
        if FAIL:
            paths.fail()
        """,
    )
    script, main = stored(str(project.path / "src/train.py")), sys.modules["__main__"]
    for name in ("src/train.py", "src/own_parts/paths.py"):
        project.write(name, "raise SystemExit('edited')")
    ran = script.run()
    assert (ran.__file__, ran.paths.HERE) == (
        str(project.path / "src/train.py"),
        str(project.path / "src/own_parts/paths.py"),
    )
    assert (type(ran.copy), ran.source, ran.ended) == (ran.Own, "class Own:\n    pass\n", [True])
    assert sys.modules["__main__"] is main
    assert os.environ.get("KERAS_BACKEND") != "jax"
    assert "jax" in open_stored(script.code, script.config.settings.script).backend_note
    with pytest.raises(ZeroDivisionError) as caught:
        script.run("script.FAIL=true")
    lines = format_traceback(caught.value).splitlines()
    assert lines[1:3] == [f'  File "{ran.__file__}", line 11, in <module>', "    paths.fail()"]
    assert "    return 1 / 0" in lines


def test_another_exit_code_is_a_failure(project, stored):
    project.write("train.py", "raise SystemExit(3)")
    with pytest.raises(TrialrunError, match=r"train\.py exited with code 3"):
        stored("train.py").run()


def test_a_notebook_is_its_code_cells(project, stored):
    sources = [
        "%matplotlib inline\n!pip install no-such-thing\nWORD = 'a'\nodd = (7\n% 2)",
        "%%time\nif odd:\n    !echo {WORD} > said.txt\nsaid = !cat said.txt",
        "%%html\n<b>no Python</b>",
    ]
    cells = [{"cell_type": "code", "source": [one], "outputs": ["private"]} for one in sources]
    cells.append({"cell_type": "markdown", "source": "private"})
    project.write("study.ipynb", json.dumps({"cells": cells}))
    script = stored("study.ipynb script.WORD=b")
    assert script.run().said == ["b"]
    assert not any(b"private" in file.read_bytes() for file in script.code.iterdir())


@pytest.mark.parametrize("name", ["train.py", "train.ipynb"])
def test_autograph_compiles_the_stored_copy(project, stored, name):
    text = """import tensorflow as tf
@tf.function
def total(count):
    found = 0
    for each in tf.range(count):
        found += 2 * each
    return found
found = int(total(tf.constant(4)))
"""
    notebook = json.dumps({"cells": [{"cell_type": "code", "source": text}]})
    content = text if name.endswith(".py") else notebook
    project.write(name, content)
    script = stored(name)
    project.write(name, content.replace("2 * each", "3 * each"))
    assert script.run().found == 12
