"""Scoring a trained model on one of its run's splits, or on other data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from runner.artifacts import labelled_files
from runner.artifacts.loading import Trained
from runner.artifacts.stored_task import load_compiled_task, rebuild_model
from runner.artifacts.views import WithoutValidation, side_by_side
from runner.config.config import Config
from runner.config.objective import Objective
from runner.config.settings import ObjectiveSettings, Target
from runner.config.stored import foreign_code
from runner.config.targets import locate
from runner.core.batch import name_of
from runner.core.source import Context, Source, Split, source_extras
from runner.core.task import NoTask, Task, task_extras
from runner.errors import ConfigError, DataError
from runner.factory.parts import open_source, wanted_by
from runner.factory.task import make_task_for_objectives, new_task
from runner.keras_fit.own_test_step import OwnStepScorer
from runner.serving.predicting import encoder_of
from runner.serving.signature import Signature
from runner.store import migrate
from runner.tasks.thresholds import threshold_of
from runner.training.adapter import adapter_of
from runner.training.baselines import plain_name
from runner.training.evaluation import Evaluation
from runner.utils.terminal import warn

_FOR_OTHER_DATA = "runner.data.other_data.settings_for"


@dataclass(frozen=True)
class Evaluator:
    source: Source
    task: Task | None
    """None for a model with its own `train_step`, which its `test_step` scores."""
    objective: Objective
    batch_size: int

    @classmethod
    def of(
        cls,
        trained: Trained,
        *,
        other: Path | None = None,
        table_format: Mapping[str, Any] | None = None,
        trust: bool = False,
    ) -> "Evaluator":
        """With `other`, the test split is all of that data, read as the model's own was."""
        if not trained.signature.settings.get("preprocessing", {}).get("keeps_targets", True):
            raise ConfigError(
                "This model's own preprocessing makes its targets, so only it can score itself. "
                "In Python, compile trialrun.load(REF).network and call its evaluate."
            )
        stored, stated = _read_settings(trained, trust), table_format or {}
        task = Target.model_validate(stored["task"])
        if views := trained.signature.member_signatures:
            sources = [
                _open_data(
                    Trained(view),
                    _member_settings(stored, views[0], view, trust),
                    other,
                    stated,
                )
                for view in views
            ]
            source: Source = side_by_side(sources, trained.spec)
        else:
            source = _open_data(trained, stored, other, stated)
        if trained.signature.settings.get("has_all_folds"):
            source = cast(Source, WithoutValidation(source))
        signature, spec, made = trained.signature, trained.spec, None
        objective = ObjectiveSettings.model_validate(stored["objective"])
        if signature.settings.get("own_step"):
            rebuild_model(trained)
        elif signature.decoding.get("compiled"):
            make = partial(load_compiled_task, trained, batch_size=stored["batch_size"])
            made = make_task_for_objectives(make, task, spec, objective.metric)
            if threshold := threshold_of(made):
                threshold.value = signature.decoding.get("threshold")
        else:
            make = partial(new_task, spec=spec)
            made = make_task_for_objectives(make, task, spec, objective.metric)
            task_extras(made).restore(tuple(signature.outputs["shape"]), signature.decoding)
        return cls(source, made, objective.first, stored["batch_size"])

    @property
    def held_out(self) -> Split:
        return "test" if self.source.size("test") else "val"

    def first_of(self, *splits: Split) -> Split:
        """The first of these that has examples. Other data has only a test split."""
        return next(filter(self.source.size, splits), "test")

    def score(
        self, trained: Trained, split: Split, *, by_outputs: bool = False
    ) -> dict[str, float]:
        """A compiled model scores itself, unless `by_outputs`, which compares two forms of it."""
        if split == "val" and isinstance(self.source, WithoutValidation):
            raise ConfigError(
                "This ensemble has members from every fold, so it has trained on all validation "
                "examples. Its out-of-fold scores are in its run. Name test data with --data."
            )
        if not self.source.size(split):
            raise ConfigError(f"The data has no {split} examples. Choose another --split.")
        scores = self.evaluation(trained, by_outputs=by_outputs).scores(split)
        # An example of a class that the model has no output for is a mistake, whatever it says.
        known = self.source.size(split) / self.count(split)
        return {
            name: value * known if "accuracy" in plain_name(name) else value
            for name, value in scores.items()
        }

    def count(self, split: Split) -> int:
        return self.source.size(split) + source_extras(self.source).unknown_targets

    def evaluation(self, trained: Trained, *, by_outputs: bool = False) -> Evaluation:
        if self.task is None:
            scorer = OwnStepScorer(trained.rebuilt, self.source, self.batch_size)
            if not scorer.names:
                raise ConfigError(
                    "This model cannot be scored: it needs a test_step, and the data a validation "
                    "or a test split."
                )
            return Evaluation(self.source, NoTask(), self.batch_size, scorer)
        adapter = adapter_of(self.task)
        network = None if adapter.is_models_own and not by_outputs else trained.network
        return adapter.network_evaluation(network, self.source, self.batch_size)


def _read_settings(trained: Trained, trust: bool) -> dict[str, Any]:
    stored = dict(trained.signature.settings)
    if trained.folder and stored.get("is_foreign"):
        raise ConfigError(
            f"The last fit of {trained.folder.ref} ran under Keras's own fit, so the run does not "
            "know its targets. Score the output of predict, or trialrun.load(REF).network."
        )
    if trained.folder:  # A resume may have told its config where the data has moved.
        tree = trained.folder.config().in_effect
        pinned = tree.get("pinned", {})
        stored = tree | {
            "batch_size": pinned.get("used", {}).get(
                "train.batch_size", tree["train"]["batch_size"]
            ),
            "data_digest": pinned.get("data_digest"),
            "data_pins": pinned.get("data"),
        }
    elif "data" not in stored:
        raise ConfigError("This file does not say what it was trained on, so it cannot be scored.")
    elif not trust:
        _require_our_code({key: stored[key] for key in ("data", "task")})
    return stored | {key: Config({key: stored[key]}).value(key) for key in ("data", "task")}


def _require_our_code(settings: dict[str, Any]) -> None:
    if foreign := foreign_code([settings]):
        raise ConfigError(
            f"Scoring this file would run code that is not trialrun's: {', '.join(foreign)}. "
            "If you trust whoever made it, add --trust."
        )


def _member_settings(
    stored: dict[str, Any], first: Signature, view: Signature, trust: bool
) -> dict[str, Any]:
    """An ensemble's settings, changed as one of its views differs from the first."""
    own, usual = view.settings["data"], first.settings["data"]
    changes = {key: value for key, value in own.items() if value != usual.get(key)}
    if not trust:
        _require_our_code({"data": changes})
    kept = {key: view.settings[key] for key in ("data_digest", "data_pins")}
    return stored | kept | {"data": stored["data"] | Config({"data": changes}).value("data")}


def _open_data(
    trained: Trained, stored: dict[str, Any], other: Path | None, stated: Mapping[str, Any]
) -> Source:
    choice, signature = stored["choices"]["data"], trained.signature
    path = other.expanduser().absolute() if other else None
    is_users = choice in ("custom", "script")
    is_named = path and is_users and labelled_files.has_columns(path, signature)
    if stated and not (is_named or encoder_of(signature).reads_columns):
        raise ConfigError(f"{min(stated)} describes a table, and this model does not read tables.")
    data, task = (Target.model_validate(stored[key]) for key in ("data", "task"))
    context = Context(
        wanted_by(task),
        0,
        stored["batch_size"],
        stored["data_pins"] or {},
        table_format=stated,
        split_codes=trained.split_codes,
        embeds_columns=bool(trained.spec.table),
    )
    if not path:
        if choice == "script":
            raise ConfigError("Only the script can make its data. Name labelled data with --data.")
        return _open_training_data(data, context, stored["data_digest"])
    context = replace(
        context, spec=trained.spec, encoding=signature.encoding, pinned={}, split_codes=None
    )
    if is_named:
        return labelled_files.read_labelled(path, signature, context)
    if is_users and labelled_files.has_class_folders(path, signature):
        return labelled_files.read_class_folders(path, signature, context)
    settings = locate("data", _FOR_OTHER_DATA)(choice, data.target, data.arguments, path)
    return _open_other_data(Target.model_validate(settings), context, trained)


def _open_training_data(data: Target, context: Context, digest: str | None) -> Source:
    fix = "Name labelled data to score with --data."
    try:
        source = open_source(data, context)
    except ConfigError as error:
        raise ConfigError(
            f"The data that it was trained on cannot be read. {error} {fix}"
        ) from error
    if not migrate.is_same_data(digest, source):
        raise ConfigError(f"The data has changed since training, and so have its splits. {fix}")
    return source


def _open_other_data(data: Target, context: Context, trained: Trained) -> Source:
    source = open_source(data, context)
    found, wanted = source.spec.input_fields, trained.spec.input_fields
    if found.keys() != wanted.keys():
        raise DataError(
            f"The model takes {', '.join(map(name_of, wanted))}, and this data has "
            f"{', '.join(map(name_of, found))}."
        )
    has_fields = trained.signature.encoding["kind"] == "fields"
    if not has_fields and source.spec.input_shape != trained.spec.input_shape:
        raise DataError(
            f"The model takes examples of shape {trained.spec.input_shape}, and these are "
            f"{source.spec.input_shape}."
        )
    for warning in source_extras(source).warnings:
        warn(warning)
    return source
