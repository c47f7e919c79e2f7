"""Which settings count as set on purpose."""

import pytest

from runner.config.compose import Composer
from runner.config.config import Config, single_run
from runner.config.overrides import parse_overrides
from runner.config.resuming import changed_keys, without_stale_pins
from runner.errors import ConfigError
from runner.sweep.plan import SweepPlan


def given(words, config_dir=None):
    return single_run(Composer(config_dir), words.split()).settings.pinned.given


def amended(config, words):
    return Config.new(Composer().amend(config.tree, parse_overrides(words.split())))


def test_defaults_are_not_given():
    assert given("train.epochs=3 model.widths=[4]") == []


def test_a_typed_default_is_given():
    typed = "optimizer=adam optimizer.lr=1e-3 train.batch_size=64"
    assert given(typed) == ["optimizer", "optimizer.lr", "train.batch_size"]


def test_presets_and_the_users_own_options_give_what_they_name(tmp_path):
    for name, text in {
        "experiment/mine": "# @package _global_\ndefaults: [override /optimizer: adam]\n"
        "optimizer: {lr: 1.0e-3}\ntrain: {batch_size: 64}",
        "decay/constant": "_target_: runner.training.schedules.constant",
    }.items():
        (file := tmp_path / f"{name}.yaml").parent.mkdir()
        file.write_text(text)
    always = ["decay._target_", "optimizer"]
    assert given("experiment=mine", tmp_path) == [*always, "optimizer.lr", "train.batch_size"]
    assert given("experiment=mine optimizer=sgd", tmp_path) == [*always, "train.batch_size"]


def test_a_sweeps_axes_are_given():
    words = ["optimizer.lr=1e-3,1e-2", "decay=constant,cosine"]
    plan = SweepPlan.compose(Composer(), parse_overrides(words, sweeping=True))
    config = plan.trial_config({"optimizer.lr": 1e-3, "decay": "constant"}, plan.repeats[0])
    assert config.settings.pinned.given == ["decay", "optimizer.lr"]


def test_a_rerun_adds_to_what_was_given_and_a_new_choice_clears_its_group():
    stored = single_run(Composer(), ["optimizer.lr=0.5"]).with_values({"pinned.schedule_steps": 9})
    assert amended(stored, "optimizer=adam").settings.pinned.given == ["optimizer", "optimizer.lr"]
    assert amended(stored, "optimizer=sgd").settings.pinned.given == ["optimizer"]
    rerun = without_stale_pins(stored, amended(stored, "train.batch_size=64"))
    assert rerun.settings.pinned.schedule_steps is None


def test_a_resume_cannot_replace_what_the_code_supplied_with_a_default():
    stored = single_run(Composer(), ["id=a"])
    changed_keys(stored, amended(stored, "optimizer.lr=1e-3"))
    compiled = stored.with_values({"pinned.used": {"optimizer.lr": 0.5}})
    with pytest.raises(ConfigError, match=r"began with the optimizer\.lr that your code sets"):
        changed_keys(compiled, amended(compiled, "optimizer.lr=1e-3"))
