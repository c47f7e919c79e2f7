"""Default spaces, conditions and the elements of lists."""

import pytest

from runner.config.compose import Composer
from runner.config.overrides import parse_overrides
from runner.errors import ConfigError
from runner.sweep.driver import amend_for_resume
from runner.sweep.preflight import Preflight
from runner.sweep.space import Repeat
from tests.sweep.test_plans import COMPOSER, points, preflight

DEFAULT = ["model.widths", "model.dropout", "optimizer.lr"]
DEEP = "+model.depth=1,2,3 +model.width2=32,64"


def amend(words, more):
    overrides = parse_overrides(more.split(), sweeping=True)
    return Preflight.of(preflight(words).plan.amend(COMPOSER, overrides))


def test_the_model_the_optimizer_and_the_decay_each_contribute():
    plan = preflight("sweep=tpe optimizer=adamw decay=cosine seed=0,1").plan
    assert plan.varied == [*DEFAULT, "optimizer.weight_decay", "decay.end_factor"]
    assert list(plan.baseline.values()) == [[128, 64], 0.0, 1e-3, 0.004, 0.0]
    assert "_space_" not in str(plan.bases)


@pytest.mark.slow
@pytest.mark.parametrize("group", ["model", "optimizer", "decay"])
def test_every_shipped_space_has_valid_settings(group):
    for option in set(COMPOSER.options(group)) - {"custom"}:
        found = preflight(f"sweep=random {group}={option}")
        for point in found.points:
            found.plan.trial_config(point, Repeat(0))
        assert option == "constant" or any(key.startswith(group) for key in found.plan.varied)


def test_what_is_typed_is_not_searched():
    assert preflight("sweep=tpe model.widths.0=8 optimizer.lr=1").plan.varied == ["model.dropout"]
    assert preflight("sweep=tpe train.init_from=last").plan.varied == ["optimizer.lr"]
    typed = preflight("sweep=tpe train.l2=0,0.1").plan
    assert (typed.varied, typed.baseline) == (["train.l2"], {"train.l2": 0})


def test_the_baseline_leaves_to_a_users_code_what_it_may_supply():
    assert preflight("sweep=tpe model=custom model._target_=nets.compiled").plan.baseline == {}


@pytest.mark.parametrize(
    ("words", "trials"),
    [
        ("", 20),
        ("sweep.max_minutes=3", None),
        ("sweep.max_minutes=3 sweep.trials=20", 20),
        ("sweep.max_minutes=3 train.l2=interval(0,1)", None),
        ("sweep.budget=9", None),
    ],
)
def test_a_deadline_or_a_budget_replaces_the_default_number_of_trials(words, trials):
    assert preflight(f"sweep=tpe {words}").trials == trials


@pytest.mark.slow
def test_a_preset_adjusts_the_space_and_gives_way_to_a_typed_grid(project):
    project.write(
        "conf/experiment/mine.yaml",
        """
        # @package _global_
        defaults:
          - override /sweep: auto
        model: {_space_: {widths: null}}
        optimizer: {_space_: {lr: [0.1, 0.2]}}
        train: {_space_: {batch_size: [8, 16]}}
        sweep: {prune: asha}
        """,
    )
    composer = Composer(project.path / "conf")
    search = preflight("experiment=mine", composer)
    assert (search.settings.method, search.settings.prune) == ("tpe", "asha")
    assert search.settings.space == {
        "model.dropout": "interval(0, 0.5)",
        "optimizer.lr": "choice(0.1,0.2)",
        "train.batch_size": "choice(8,16)",
    }
    assert "optimizer" not in str(search.plan.bases[0].get("pinned"))
    other = preflight("experiment=mine optimizer=sgd", composer)
    assert other.settings.space["optimizer.lr"].startswith("tag(log")
    for words in ("train.l2=0,1", "seed=0,1"):
        grid = preflight(f"experiment=mine {words}", composer)
        assert (grid.is_grid, grid.trials, grid.settings.prune) == (True, 2, None)


def test_a_misspelt_key_in_a_space_is_refused(project):
    project.write("conf/model/mine.yaml", "defaults: [mlp]\n_space_: {droput: [0, 0.1]}")
    with pytest.raises(ConfigError, match=r"lists model\.droput.*Did you mean model\.dropout"):
        preflight("sweep=tpe model=mine", Composer(project.path / "conf"))


def test_a_rerun_works_the_default_space_out_again_and_a_resume_keeps_it():
    assert amend("sweep=tpe", "optimizer.lr=0.1").plan.varied == DEFAULT[:2]
    assert amend("sweep=tpe", "optimizer=momentum").plan.varied[-1] == "optimizer.momentum"
    typed = amend("sweep=tpe", "train.l2=0,1").plan
    assert (typed.varied, typed.baseline) == (["train.l2"], {"train.l2": 0})
    plan = preflight("sweep=tpe").plan
    seeds = parse_overrides(["seed=0,1", "sweep=tpe"], sweeping=True)
    assert amend_for_resume(plan, COMPOSER, seeds, []).plan.baseline == plan.baseline
    with pytest.raises(ConfigError, match=r"optimizer\.lr"):
        amend_for_resume(plan, COMPOSER, parse_overrides(["optimizer.lr=0.1"]), [])


@pytest.mark.parametrize(
    "when",
    [
        "sweep.when={model.width2:{model.depth:[2,3]}}",
        "sweep.when.model.width2.model.depth=[2,3]",
        "sweep.when={model.width2:{model.depth:'interval(2,9)'}}",
    ],
)
def test_a_setting_is_swept_only_where_its_condition_holds(when):
    assert points(f"{DEEP} {when}") == [
        "model.depth=1",
        *(f"model.depth={depth} model.width2={width}" for depth in (2, 3) for width in (32, 64)),
    ]


def test_conditions_chain_and_may_name_a_group():
    when = "sweep.when={train.l2:{optimizer:sgd},train.ema:{train.l2:0.1}}"
    assert sorted(points(f"train.ema=0.5,0.9 train.l2=0,0.1 optimizer=adam,sgd {when}")) == [
        "optimizer=adam",
        "train.ema=0.5 train.l2=0.1 optimizer=sgd",
        "train.ema=0.9 train.l2=0.1 optimizer=sgd",
        "train.l2=0 optimizer=sgd",
    ]


def test_the_bounds_of_a_conditional_setting_are_among_a_searchs_checks():
    found = points(f"sweep=tpe {DEEP} sweep.when={{model.width2:{{model.depth:3}}}}")
    assert {"model.depth=3 model.width2=32", "model.depth=3 model.width2=64"} <= set(found)


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("{model.width:{model.depth:2}}", "Swept: model.depth, model.width2"),
        ("{model.width2:[2]}", "Write sweep.when as"),
        ("[model.width2]", "Write sweep.when as"),
        ("{model.width2:{model.dept:2}}", "Did you mean model.depth"),
        ("{model.width2:{model.depth:[4,5]}}", "out of every trial"),
        ("{model.width2:{model.activation:tanh}}", "out of every trial"),
        ("{model.width2:{seed:0}}", "cannot depend on seed"),
        ("{model.width2:{model.depth:2},model.depth:{model.width2:32}}", "in a circle"),
    ],
)
def test_a_bad_condition_is_refused(when, expected):
    with pytest.raises(ConfigError, match=expected):
        preflight(f"{DEEP} sweep.when={when}")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("model.widths.0=32,64", [[32, 64], [64, 64]]),
        ("model.widths=[1,2,3] model.widths.2=8,9", [[1, 2, 8], [1, 2, 9]]),
        ("model.widths.2=8,9 model.widths=[1],[1,2,3]", [[1], [1, 2, 8], [1, 2, 9]]),
    ],
)
def test_an_element_is_swept_in_each_list_that_has_it(words, expected):
    found = preflight(words)
    configs = [found.plan.trial_config(point, Repeat(0)) for point in found.points]
    assert [config.tree["model"]["widths"] for config in configs] == expected
