"""Loading a trained network and its signature from a run or a file."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.artifacts import adapted, at_hand, networks, packages
from runner.artifacts.averaging import Part, build_average
from runner.artifacts.keras_files import load_parts
from runner.artifacts.references import InRun, Location, passed_models
from runner.artifacts.saving import weights_digest
from runner.artifacts.signature import (
    as_signed,
    first_spec_of,
    foreign_signature,
    signature_of,
    spec_of,
)
from runner.artifacts.tensors import read_checkpoint_weights
from runner.core.batch import Nested, flatten, nest
from runner.core.source import Array
from runner.core.spec import Spec
from runner.errors import TrialrunError, WeightsError
from runner.factory.network import building, float32_model
from runner.factory.parts import context_of, open_source
from runner.factory.task import new_task
from runner.factory.validation import require_callable, require_fit, require_usable
from runner.keras_fit.compile_arguments import batch_fields
from runner.keras_fit.own_state import optimizers_of
from runner.keras_fit.own_test_step import as_data
from runner.nn.graphs import Graphs
from runner.nn.keras_internals import all_layers, load_assets
from runner.nn.probing import find_output_activation
from runner.serving.endpoints import widen_floats
from runner.serving.signature import Signature
from runner.store import migrate
from runner.store.folder import MODEL, SAVED_MODEL, SIGNATURE, Folder
from runner.store.members import read_members
from runner.store.stages import Stages
from runner.usercode import from_python, user_code
from runner.usercode.user_code import is_ours
from runner.utils.terminal import warn

Function = Callable[[Nested], Nested]


@dataclass(frozen=True)
class Trained:
    signature: Signature
    graph: Function | None = None
    """The network as a function of tensors. LiteRT has none, nor has a model without `call`."""
    stored_model: keras.Model | None = None
    interpreter: Function | None = None
    run: InRun | None = None
    unpacked: Path | None = None
    """The folder of an archive's files."""
    file: Path | None = None
    """A Keras file of the model that needs the user's classes."""
    trust: bool = False
    given: Any = None
    """A function or a model that the caller gave, in place of the one that the run names."""

    @classmethod
    def of_keras(
        cls, signature: Signature, model: keras.Model, run: InRun | None = None
    ) -> "Trained":
        graph = partial(as_signed(model, signature), training=False)
        return cls(signature, graph if signature.output_fields else None, model, run=run)

    @property
    def folder(self) -> Folder | None:
        return self.run.folder if self.run else None

    @property
    def split_codes(self) -> Array | None:
        """Which examples its run held out. Only a run and an archive have the record."""
        folder = Folder(self.unpacked) if self.unpacked else self.folder
        return folder.split_codes() if folder else None

    @property
    def spec(self) -> Spec:
        return spec_of(self.signature)

    @property
    def first_spec(self) -> Spec:
        return first_spec_of(self.signature)

    @cached_property
    def model(self) -> keras.Model | None:
        """`own_model`, or None if it cannot be built."""
        with suppress(TrialrunError):
            return self.own_model
        return None

    @cached_property
    def own_model(self) -> keras.Model:
        """The Keras model. One with the user's own layers is built only now, by the user's code."""
        if self.stored_model is not None:
            return self.stored_model
        if self.run:
            return _make_own_model(self.run, self.trust)[1]
        if self.file and self.trust:
            return _from_config(self.file, self.signature, None, trust=True)
        raise WeightsError(
            "This file has no Keras model that loads without your code. Load its run, or define "
            "or import your classes and load an archive with trust=True."
        )

    @cached_property
    def own_model_or_parts(self) -> keras.Model:
        """Of a model without `call`, the sub-models of Keras's own layers need no code."""
        try:
            return self.own_model
        except TrialrunError as error:
            if not (self.file and (parts := load_parts(self.file))):
                raise
            warn(f"this network is a stand-in, with only the sub-models of Keras's layers. {error}")
            return parts

    @cached_property
    def rebuilt(self) -> keras.Model:
        """The model as the run's own function makes and compiles it, with these weights."""
        if self.run is None:
            raise WeightsError("That needs the model's code, so name its run instead of a file.")
        if self.given is None and self.run.folder.config().settings.script:
            raise WeightsError(
                "Only the script can make that. In Python, use trialrun.load(REF, model=MODEL) "
                "with a new, compiled instance."
            )
        return _rebuilt(self.run, self.given)[1]

    @cached_property
    def network(self) -> Function:
        """From nested arrays to nested arrays."""
        if self.interpreter:
            return self.interpreter
        if (graph := self.graph) is None:
            raise WeightsError(
                "This model has no call that takes its data's inputs, so it cannot predict. Use "
                "its parts in Python, through trialrun.load(...).network."
            )

        def forward(batch: dict[str, tf.Tensor]) -> Nested:
            return widen_floats(graph(nest(batch, "inputs")))

        rows = self.signature.encoding.get("state_rows")
        shapes = {key: (rows, *one["shape"]) for key, one in self.signature.input_fields.items()}
        # One graph serves batches of every size, unless the user's code may need to know theirs.
        model = self.stored_model
        layers = [] if model is None else [model, *all_layers(model)]
        has_code = any(
            isinstance(layer, keras.layers.Lambda)
            or not type(layer).__module__.startswith("keras.")
            for layer in layers
        )
        has_free_length = any(None in shape[1:] for shape in shapes.values())
        graphs = Graphs(forward, free=shapes if has_free_length or not has_code else None)
        return lambda inputs: tf.nest.map_structure(np.asarray, graphs(flatten("inputs", inputs)))


def load(
    location: Location, *, may_build: bool = True, trust: bool = False, given: Any = None
) -> Trained:
    """With `may_build`, a run whose stored files do not suffice is rebuilt from its config."""
    if isinstance(location, InRun) and location.folder.config().settings.script:
        _require_scripts_model(location)
    if given is not None:
        if not isinstance(location, InRun) or location.folder.config().is_ensemble:
            raise WeightsError("model= is for a single run or a sweep. Name one, or leave it out.")
        return replace(Trained.of_keras(*_rebuilt(location, given), location), given=given)
    if isinstance(location, InRun):
        return replace(_from_run(location, may_build, trust), trust=trust)
    kind = packages.kind_of(location)
    if kind == "archive":
        unpacked = packages.unpack_to_cache(location)
        return replace(_from_folder(unpacked), unpacked=unpacked, trust=trust)
    signature = None if kind in ("weights", "checkpoint") else packages.signature_in(location)
    if kind == "keras" and trust and signature and networks.needs_code(location):
        return Trained.of_keras(signature, _from_config(location, signature, None, trust=True))
    if kind == "keras":
        model = networks.load_keras(location)
        return Trained.of_keras(signature or _bare_signature(model, location), model)
    if signature is None:
        raise WeightsError(
            f"{location} has no network that trialrun exported. Weights alone can only start a "
            "run, with train.init_from."
        )
    if kind != "litert":
        return Trained(signature, networks.load_saved_model(location, signature))
    return Trained(signature, interpreter=networks.LiteRt(location, signature))


def _require_scripts_model(run: InRun) -> None:
    folder = run.folder
    if (folder.path / MODEL).is_file():
        return
    if not folder.result().status.is_success:
        raise WeightsError(
            f"{folder.ref} has no model yet, since a script's is stored when the script has ended. "
            f"Continue it with: trialrun resume {folder.ref}"
        )
    if Stages(folder).ending(1):
        raise WeightsError(
            f"{folder.ref} has stored no model: its last fit ran under Keras's own fit, with a "
            "model that declares no keras.Input. Have the script save the model."
        )
    raise WeightsError(
        f"{folder.ref} has no model, since its script never calls fit. Have the script save one."
    )


def _read_signature(folder: Path) -> Signature:
    return migrate.signature((folder / SIGNATURE).read_bytes(), folder)


def _from_folder(folder: Path, run: InRun | None = None) -> Trained:
    """From the stored files alone."""
    signature = _read_signature(folder)
    if (folder / SAVED_MODEL).is_dir():
        graph = networks.load_saved_model(folder / SAVED_MODEL, signature)
        return Trained(signature, graph, run=run, file=folder / MODEL)
    if not signature.output_fields:
        return Trained(signature, run=run, file=folder / MODEL)
    return Trained.of_keras(signature, networks.load_keras(folder / MODEL), run)


def _from_run(run: InRun, may_build: bool, trust: bool) -> Trained:
    path = run.folder.path
    if run.moment != "best" and run.folder.config().is_ensemble:
        raise WeightsError(
            f"{run.folder.ref} is an ensemble, which has no steps. Drop @{run.moment}."
        )
    if (path / MODEL).is_file() and not networks.needs_code(path / MODEL):
        model = networks.load_keras(path / MODEL)
        if not run.is_stored:
            _set_weights(model, run)
        return Trained.of_keras(_read_signature(path), model, run)
    if not may_build:
        if run.is_stored:
            return _from_folder(path)
        raise WeightsError(
            f"{run} has no stored network that loads without building its config. Export it as an "
            "archive first."
        )
    if run.is_stored and (path / SAVED_MODEL).is_dir():
        with suppress(TrialrunError):  # Such as a graph that calls back into Python.
            return _from_folder(path, run)
    if run.is_stored and not _read_signature(path).output_fields:
        return _from_folder(path, run)
    return Trained.of_keras(*_make_own_model(run, trust), run)


def _make_own_model(run: InRun, trust: bool) -> tuple[Signature, keras.Model]:
    """By the run's function, or else from what this process has of the script that passed it."""
    folder, config = run.folder, run.folder.config()
    is_out_of_reach = at_hand.was_passed(config.settings) and not from_python.is_live()
    function = at_hand.find_function(config.settings, folder.code, [*passed_models])
    if not is_out_of_reach or (function and not config.is_ensemble):
        return _rebuilt(run, function)
    try:
        if not (folder.path / MODEL).is_file():
            raise WeightsError("The run has not finished, so it has stored no architecture.")
        signature = _read_signature(folder.path)
        with user_code.importable(folder.code):
            return signature, _from_config(folder.path / MODEL, signature, run, trust=trust)
    except TrialrunError as error:
        digest = folder.result().weights_sha256
        for model in passed_models:  # It was trained in place, and may still be as the run left it.
            if run.is_stored and isinstance(model, keras.Model) and weights_digest(model) == digest:
                return _read_signature(folder.path), model
        origin = "made by its script" if config.settings.script else "passed from Python"
        raise WeightsError(
            f"The model of {run} was {origin}, and cannot be built here. {error} In a "
            "script that defines or imports its classes, call trialrun.load(REF, trust=True), or "
            "add model= with its function or a new instance."
        ) from error


def _from_config(
    file: Path, signature: Signature, run: InRun | None, *, trust: bool
) -> keras.Model:
    with building(0, "float32"), warnings.catch_warnings(action="ignore"):
        model = at_hand.make_from_config(file, run.folder if run else None, trust=trust)
        load_assets(model, file)
        require_callable(as_signed(model, signature), spec_of(signature))
        if signature.settings.get("own_step"):
            _build_as_its_step_does(model, spec_of(signature))
    try:
        with warnings.catch_warnings(action="ignore"):
            model.load_weights(file)
    except ValueError as error:
        problem = networks.in_one_line(error)
        raise WeightsError(f"The weights do not fit the classes here: {problem}.") from error
    adapted.restore(model, adapted.in_keras_file(file))
    adapted.make_portable(model)
    if run and not run.is_stored:
        _set_weights(model, run)
    return model


def _set_weights(model: keras.Model, run: InRun) -> None:
    values = read_checkpoint_weights(run)[1]
    try:
        model.set_weights(values)
    except ValueError as error:
        raise WeightsError(f"The weights of {run} do not fit its model: {error}") from error


def _rebuilt(run: InRun, given: Any = None) -> tuple[Signature, keras.Model]:
    folder, config = run.folder, run.folder.config()
    if given is None:
        given = at_hand.find_function(config.settings, folder.code, [*passed_models])
    with user_code.importable(folder.code), at_hand.naming(given, config.settings) as settings:
        if config.is_ensemble:
            return _rebuilt_ensemble(run)
        if (folder.path / SIGNATURE).is_file():
            signature = _read_signature(folder.path)
            model = float32_model(settings, first_spec_of(signature))
            if signature.settings.get("own_step"):
                _build_as_its_step_does(model, spec_of(signature))
        else:  # Without a signature, only its data can tell.
            source = open_source(
                settings.data, context_of(settings, settings.pinned.data, folder.split_codes())
            )
            require_usable(settings, source)
            model, task = float32_model(settings, source.spec), new_task(settings.task, source.spec)
            is_users = not is_ours(settings.model.target)
            require_fit(model, source.spec, task, may_end_in_activation=is_users)
            signature = signature_of(config, source, task)
    adapted.restore(model, adapted.in_folder(folder.path))
    adapted.make_portable(model)
    _set_weights(model, run)
    return signature, model


def _rebuilt_ensemble(run: InRun) -> tuple[Signature, keras.Model]:
    path, parts = run.folder.path, []
    for member in read_members(run.folder):
        own = migrate.signature(member.signature, path)
        model = float32_model(member.config.settings, first_spec_of(own))
        parts.append(Part(f"trial_{member.trial}", model, own, member.weight))
    signature = _read_signature(path)
    model = build_average(parts, signature)
    adapted.restore(model, adapted.in_folder(path))
    adapted.make_portable(model)
    with packages.reading(path / MODEL):
        model.load_weights(path / MODEL)
    return signature, model


def _build_as_its_step_does(model: keras.Model, spec: Spec) -> None:
    """Some layers get their weights only when the step first calls them."""
    if all(layer.built for layer in all_layers(model)):
        return
    if not optimizers_of(model):
        model.optimizer = keras.optimizers.SGD()
    batch = {
        key: tf.TensorSpec([None, *field.shape], field.dtype)
        for key, field in batch_fields(spec).items()
    }
    step = tf.function(lambda batch: model.train_step(as_data(batch)), autograph=False)
    with suppress(Exception):  # If its layers are still not built, the weights will not fit.
        step.get_concrete_function(batch)


def _bare_signature(model: keras.Model, file: Path) -> Signature:
    """For a Keras file from elsewhere. With one plain input and output, it predicts classes."""
    if not getattr(model, "inputs", ()):
        raise WeightsError(f"{file} does not declare its inputs. Build it with keras.Input.")
    inputs, outputs = model.inputs[0], model.outputs[0]
    is_plain = inputs.dtype != "string" and None not in (*inputs.shape[1:], *outputs.shape[1:])
    if len(model.inputs) > 1 or len(model.outputs) > 1 or not is_plain:
        return foreign_signature(model)
    return Signature(
        inputs={"dtype": inputs.dtype, "shape": inputs.shape[1:]},
        outputs={"dtype": "float32", "shape": outputs.shape[1:]},
        classes=list(map(str, range(max(2, outputs.shape[-1])))),
        decoding={
            "kind": "class",
            "from_logits": find_output_activation(model, inputs.shape[1:], inputs.dtype)
            in (None, "rectifier"),
        },
        settings={"is_foreign": True},
    )
