"""The overrides that train a run's config again, on its validation examples too.

Lengths are turned into epochs, which then scale with the data by themselves.
"""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runner.config.config import Config
from runner.config.given import used_in
from runner.config.overrides import spell
from runner.config.settings import Settings
from runner.core.source import SPLITS, Array, source_extras
from runner.errors import ConfigError, DataError, describe_data
from runner.run.launch import reopen_data
from runner.serving.signature import Signature
from runner.store import journal, migrate
from runner.store.folder import SIGNATURE, Folder, SweepFolder
from runner.store.scores import under
from runner.sweep.ranking import Leaderboard
from runner.sweep.trial_table import read_trial_table
from runner.usercode import user_code
from runner.utils.importing import import_tensorflow
from runner.utils.terminal import capture_noise, format_count, say, warn

_IN_EPOCHS = {"warmup_steps": "warmup_epochs", "steps": "epochs", "boundaries": "boundary_epochs"}
_PLATEAU = "runner.training.schedules.Plateau"


def require_clear_winner(named: Folder, best: Folder) -> None:
    """A search's winner is not what to ship if its own summary says to keep the user's config."""
    if not isinstance(named, SweepFolder):
        return
    if reference := Leaderboard(read_trial_table(named)).better_reference:
        raise ConfigError(
            f"Your own config did better than the winner of {named.ref}, but lies outside its "
            f"ranges. Refit {reference.folder.ref} for yours, or {best.ref} for the winner."
        )


def find_other_folds(named: Folder, best: Folder) -> list[Folder]:
    """If a sweep over folds was named, its best config's trials on the other folds."""
    if not (isinstance(named, SweepFolder) and best.config().tree["data"].get("folds")):
        return []
    own = next(trial for trial in read_trial_table(named).trials if trial.folder == best)
    others = (one for one in own.candidate.successes if one.repeat.fold != own.repeat.fold)
    return [one.folder for one in others if one.repeat.seed == own.repeat.seed]


def refit_overrides(source: Folder, other_folds: Sequence[Folder] = ()) -> list[str]:
    """The overrides for a refit of this run. What they change is printed.

    The best trial is that of the easiest fold, so the length and the threshold are medians.
    """
    config, result = source.config(), source.result()
    settings, step = config.settings, result.best.step
    config.require_trainable()
    if settings.script:
        raise ConfigError(
            f"{source.ref} is a script's run, and only the script can add its validation data to "
            "its training data."
        )
    if not (result.status.is_final and step):
        raise ConfigError(f"{source.ref} has not ended with best weights. Resume it first.")
    if not under("val", result.metrics):
        raise ConfigError(f"{source.ref} had no validation examples, so a refit would add none.")
    epoch = settings.pinned.steps_per_epoch
    assert epoch
    epochs = statistics.median(map(_best_epochs, [source, *other_folds]))
    changes = {**_data(config), "train.epochs": epochs}
    how = f", as the median of {1 + len(other_folds)} folds" if other_folds else ""
    say(
        f"{source.ref} was at its best after {format_count(round(epochs, 2), 'epoch')}{how}. "
        "The refit trains for as many, on its validation examples too."
    )
    if size := used_in(config.tree).get("train.batch_size"):  # It may follow from the data's size.
        changes["train.batch_size"] = size
    if settings.train.patience:
        changes["train.patience"] = None
    watchers = dict(_watching_validation(source, settings))
    for name in watchers:
        say(f"hooks.{name} is left out, since it follows a validation score.")
    if settings.decay.target == _PLATEAU or "ReduceLROnPlateau" in watchers.values():
        say("The learning rate drops at the same epochs as it did then.")
        changes |= _replayed_rates(source, config, round(epochs * epoch), epoch)
    else:
        changes |= _schedule_in_epochs(config, epoch)
    if isinstance(config.tree["task"].get("threshold"), str):
        tuned = (one.result().metrics.get("threshold/value") for one in other_folds)
        own = _signature(source).decoding["threshold"]
        changes["task.threshold"] = statistics.median([own, *filter(None, tuned)])
    words = [f"{key}={spell(value)}" for key, value in changes.items()]
    return [*words, *(f"~hooks.{name}" for name in watchers)]


def find_held_out(source: Folder, code: Path | None) -> Array | None:
    """The run's split codes, with validation joined to training. Raises if the data has changed."""
    config = source.config()
    with capture_noise():
        data = reopen_data(source, config, code)
    if not migrate.is_same_data(config.settings.pinned.data_digest, data):
        origin = describe_data(config.settings.data.target, config.settings.data.arguments)
        raise DataError(
            f"The data from {origin} has changed since {source.ref}, so a refit could train on "
            "that run's test examples. Restore the data. To train on it as it is now, name it "
            "with data.path, or start a new run with data.train_on_val=true."
        )
    if (codes := source_extras(data).split_codes) is None:
        return None
    return np.where(codes == SPLITS.index("val"), SPLITS.index("train"), codes)


def _best_epochs(run: Folder) -> float:
    return (run.result().best.step or 0) / (run.config().settings.pinned.steps_per_epoch or 1)


def _data(config: Config) -> dict[str, Any]:
    data = config.tree["data"]
    if "folds" in data or not user_code.is_ours(data["_target_"]):
        return {"data.train_on_val": True}
    if "val_fraction" in data and not data.get("val_path"):
        return {"data.val_fraction": 0}
    raise ConfigError(
        f"data={config.tree['choices']['data']} cannot train on its validation data, so it cannot "
        "be refitted."
    )


def _schedule_in_epochs(config: Config, epoch: int) -> dict[str, Any]:
    """What is given in steps. The rest of a schedule is laid out for the run's length anyway."""
    decay, changes = config.tree["decay"], {}
    for key, other in _IN_EPOCHS.items():
        if (steps := decay.get(key)) and other in decay:
            changes[f"decay.{other}"] = (
                [max(one, 0.5) / epoch for one in steps]
                if isinstance(steps, list)
                else steps / epoch
            )
    if own := used_in(config.tree).get("decay"):
        warn(f"the model's own {own} is not laid out anew. To replace it, set decay.")
    return changes


def _replayed_rates(source: Folder, config: Config, best: int, epoch: int) -> dict[str, Any]:
    """A piecewise schedule with the rates that the run logged up to its best step."""
    settings = config.settings
    warmup = settings.decay.warmup_steps or round((settings.decay.warmup_epochs or 0) * epoch)
    first = used_in(config.tree).get("optimizer.lr", settings.optimizer.lr)
    every = settings.train.eval_every or epoch
    factors, boundaries, earlier = [1.0], [], 0
    for step, rate in journal.curves(journal.read(source.journal)).get("train/lr", {}).items():
        factor = float(f"{rate / first:.5g}")
        changed = max(earlier, (step - 1) // every * every)  # A rate changes at an evaluation.
        if step > warmup and factor != factors[-1] and 0 < changed < best:
            factors.append(factor)
            boundaries.append(changed / epoch)
        earlier = step
    schedule = {"decay": "piecewise", "decay.factors": factors, "decay.boundary_epochs": boundaries}
    return schedule | ({"decay.warmup_epochs": warmup / epoch} if warmup else {})


def _watching_validation(source: Folder, settings: Settings) -> Iterator[tuple[str, str]]:
    """The name and the class of each Keras callback that needs a validation score."""
    if not settings.hooks:
        return
    with capture_noise(), user_code.importable(source.code):
        import_tensorflow()
        from runner.artifacts.signature import spec_of
        from runner.factory.network import float32_model
        from runner.hooks.users import UserHook

        spec = spec_of(_signature(source))
        model = partial(float32_model, settings, spec)
        hooks = {
            name: UserHook.build(name, one, spec, model).hook
            for name, one in settings.hooks.items()
        }
    for name, hook in hooks.items():
        is_read = getattr(hook, "save_best_only", True)
        if is_read and str(getattr(hook, "monitor", "")).startswith("val_"):
            yield name, type(hook).__name__


def _signature(source: Folder) -> Signature:
    with source.reading(SIGNATURE) as text:
        return migrate.signature(text, source.path)
