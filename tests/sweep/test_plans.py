"""What a sweep will try, and what it refuses. No worker is needed to tell."""

import pytest

from runner.config.compose import Composer
from runner.config.overrides import parse_overrides
from runner.sweep.plan import SweepPlan
from runner.sweep.preflight import Preflight
from runner.sweep.space import Repeat, label_of

COMPOSER = Composer()


def preflight(words, composer=COMPOSER):
    return Preflight.of(SweepPlan.compose(composer, parse_overrides(words.split(), sweeping=True)))


def points(words):
    return [label_of(point) for point in preflight(words).points]


def test_lists_ranges_and_globs():
    assert points("optimizer=glob(ada*,exclude=adam*)") == [
        "optimizer=adadelta",
        "optimizer=adagrad",
    ]
    assert points("train.l2=range(0,0.3,0.1)") == ["train.l2=0", "train.l2=0.1", "train.l2=0.2"]
    assert points("model.widths=[8],[8,4],[8]") == ["model.widths=[8]", "model.widths=[8,4]"]


def test_seeds_are_repeats_and_not_points():
    found = preflight("sweep=tpe sweep.trials=5 seed=range(3) optimizer.lr=interval(0.1,1)")
    assert (found.plan.varied, found.plan.seeds, found.trials) == (["optimizer.lr"], [0, 1, 2], 15)


def test_a_setting_goes_only_to_the_choices_that_have_it():
    assert points("optimizer=adam,momentum optimizer.momentum=0.5,0.8") == [
        "optimizer=adam",
        "optimizer=momentum optimizer.momentum=0.5",
        "optimizer=momentum optimizer.momentum=0.8",
    ]
    found = preflight("optimizer=momentum,sgd optimizer.momentum=0.8")
    nodes = [found.plan.trial_config(point, Repeat(0)).tree["optimizer"] for point in found.points]
    assert [node.get("momentum") for node in nodes] == [0.8, None]


def test_zipped_keys_vary_together():
    words = "optimizer=adam,sgd optimizer.lr=0.001,0.1 train.batch_size=8,16"
    assert sorted(points(f"{words} sweep.zip=[optimizer,optimizer.lr]")) == [
        "optimizer=adam optimizer.lr=0.001 train.batch_size=16",
        "optimizer=adam optimizer.lr=0.001 train.batch_size=8",
        "optimizer=sgd optimizer.lr=0.1 train.batch_size=16",
        "optimizer=sgd optimizer.lr=0.1 train.batch_size=8",
    ]


def test_a_zipped_key_may_repeat_a_value():
    words = "optimizer=adam,adam,sgd optimizer.lr=1,2,3 sweep.zip=[optimizer,optimizer.lr]"
    assert len(points(words)) == 3


@pytest.mark.slow
def test_a_space_can_stand_in_a_preset_and_what_is_typed_beats_it(project):
    project.write(
        "conf/experiment/mine.yaml",
        """
        # @package _global_
        defaults:
          - override /sweep: tpe
        sweep:
          trials: 7
          space:
            optimizer: [adam, sgd]
            optimizer.lr: tag(log, interval(1e-4, 1e-1))
            model: {dropout: "0.0,0.5"}
        """,
    )
    composer = Composer(project.path / "conf")
    found = preflight("experiment=mine", composer)
    assert (found.settings.method, found.trials) == ("tpe", 7)
    assert found.plan.varied == ["optimizer", "optimizer.lr", "model.dropout"]
    assert preflight("experiment=mine sweep=random optimizer.lr=0.1", composer).plan.varied == [
        "optimizer",
        "model.dropout",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("optimizer.lr=0.1,0.2", "start a sweep with -m"),
        ("sweep=tpe", "Start a sweep with -m"),
        ("-m optimizer=adam,sdg", "Did you mean sgd?"),
        ("-m optimizer=adam,sgd optimizer.momentum=0.5,0.9", "no setting optimizer.momentum"),
        ("-m optimizer.lr=interval(0.1,1)", "Add sweep=tpe"),
        ("-m sweep=tpe optimizer.lr=tag(log,interval(0,1))", "above 0"),
        ("-m sweep=tpe optimizer.lr=interval(1,0.1)", "lower bound first"),
        ("-m sweep=tpe seed=interval(0,9)", "repeats are never searched"),
        ("-m optimizer.lr=range(1,1000000000)", "999,999,999 points"),
        ("-m seed=range(400) train.steps=range(1,400)", "the most is 100,000"),
        (
            "-m optimizer.lr=1,2 seed=0,1 train.l2=0,1,2 sweep.zip=[optimizer.lr,train.l2]",
            "equally many",
        ),
        ("-m optimizer.lr=1,2 sweep.zip=[optimiser.lr]", "Did you mean optimizer.lr?"),
        ("-m objective.metric=val/loss,val/accuracy", "objective.metric=[val/loss,val/accuracy]"),
        ("-m optimizer.lr=glob(*)", "matches nothing"),
        ("-m sweep=random train.batch_size=interval(8,64)", "write int(interval("),
        ("-m seed=0,1 hydra/launcher=rya", "Did you mean ray?"),
        ("-m sweep=tpe model=custom model._target_=a.b optimizer.lr=0.1", "nothing to search"),
        ("-m model.widths.2=8,16", "model.widths=[128,64] has no element 2"),
        ("-m model=custom model._target_=a.b model.sizes.0=8,16", "There is no list model.sizes"),
        ("-m seed=0,1 sweep.from=last", "Add sweep=tpe"),
        ("-m sweep=tpe sweep.from=gone", "sweep.from: There are no runs"),
        ("-m task.label_smoothing=0,0.1", "Try objective.metric=val/accuracy"),
        (
            "-m seed=0,1 sweep.prune=asha objective.metric=[val/loss,val/accuracy]",
            "single objective",
        ),
    ],
)
def test_a_bad_sweep_is_named_and_leaves_nothing(project, words, expected):
    assert expected in project(*words.split(), code=2).err
    assert not list(project.path.iterdir())


def test_every_problem_is_listed_before_any_trial(project):
    words = ("model=mlp,resnet", "model.depth=8,9", "model.dropout=0.1,1.5", "optimizer.lr=0.1,-1")
    refused = project("-m", *words, code=2).err
    for expected in ("optimizer.lr=-1 is not", "model.depth=9 is not", "model.dropout=1.5 is not"):
        assert expected in refused
    assert not list(project.path.iterdir())


def test_the_bounds_of_a_search_are_checked(project):
    refused = project("-m", "sweep=random", "model.dropout=interval(0,1)", code=2).err
    assert "model.dropout=1.0 is not allowed" in refused


def test_a_dry_run_lists_the_trials_and_writes_nothing(project):
    done = project("optimizer=adam,sgd", "-m", "seed=0,1", "sweep.dry_run=true")
    assert done.out.splitlines() == [
        f"optimizer={name} seed={seed}" for name in ("adam", "sgd") for seed in (0, 1)
    ]
    assert not list(project.path.iterdir())
