"""Loading a trained network and its signature from a run or a file."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from runner.artifacts import adapted, networks, packages
from runner.artifacts.averaging import Part, build_average
from runner.artifacts.keras_files import load_parts
from runner.artifacts.references import InRun, Location
from runner.artifacts.signature import (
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
from runner.factory.network import float32_model
from runner.factory.parts import context_of, open_source
from runner.factory.task import new_task
from runner.factory.validation import require_fit, require_usable
from runner.keras_fit.compile_arguments import batch_fields
from runner.keras_fit.own_state import optimizers_of
from runner.keras_fit.own_test_step import as_data
from runner.nn.graphs import Graphs
from runner.nn.keras_internals import all_layers
from runner.nn.probing import find_output_activation
from runner.serving.signature import Signature
from runner.store import migrate
from runner.store.folder import MODEL, SAVED_MODEL, SIGNATURE, Folder
from runner.store.members import read_members
from runner.usercode import user_code
from runner.usercode.user_code import is_ours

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

    @classmethod
    def of_keras(
        cls, signature: Signature, model: keras.Model, run: InRun | None = None
    ) -> "Trained":
        graph = partial(model, training=False) if signature.output_fields else None
        return cls(signature, graph, model, run=run)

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
        """The Keras model. One with the user's own layers is built only now, by the run's code."""
        if self.stored_model is None and self.run:
            with suppress(TrialrunError):
                return self.rebuilt
        return self.stored_model

    @cached_property
    def rebuilt(self) -> keras.Model:
        """The model as the run's own function makes and compiles it, with these weights."""
        if self.run is None:
            raise WeightsError("That needs the model's code, so name its run instead of a file.")
        return _rebuilt(self.run)[1]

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
            return tf.nest.map_structure(_in_float32, graph(nest(batch, "inputs")))

        shapes = {key: (None, *one["shape"]) for key, one in self.signature.input_fields.items()}
        # Examples of free lengths come in batches of every size, which one graph then serves.
        has_free_length = any(None in shape[1:] for shape in shapes.values())
        graphs = Graphs(forward, free=shapes if has_free_length else None)
        return lambda inputs: tf.nest.map_structure(np.asarray, graphs(flatten("inputs", inputs)))


def _in_float32(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor


def load(location: Location, *, may_build: bool = True) -> Trained:
    """With `may_build`, a run whose stored files do not suffice is rebuilt from its config."""
    if isinstance(location, InRun):
        return _from_run(location, may_build)
    kind = packages.kind_of(location)
    if kind == "archive":
        unpacked = packages.unpack_to_cache(location)
        return replace(_from_folder(unpacked), unpacked=unpacked)
    signature = None if kind in ("weights", "checkpoint") else packages.signature_in(location)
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


def _read_signature(folder: Path) -> Signature:
    return migrate.signature((folder / SIGNATURE).read_bytes(), folder)


def _from_folder(folder: Path, run: InRun | None = None) -> Trained:
    """From the stored files alone."""
    signature = _read_signature(folder)
    if (folder / SAVED_MODEL).is_dir():
        graph = networks.load_saved_model(folder / SAVED_MODEL, signature)
        return Trained(signature, graph, run=run)
    if not signature.output_fields:
        return Trained(signature, stored_model=load_parts(folder / MODEL), run=run)
    return Trained.of_keras(signature, networks.load_keras(folder / MODEL), run)


def _from_run(run: InRun, may_build: bool) -> Trained:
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
    try:
        return Trained.of_keras(*_rebuilt(run), run)
    except TrialrunError:
        if run.is_stored and not _read_signature(path).output_fields:
            return _from_folder(path, run)
        raise


def _set_weights(model: keras.Model, run: InRun) -> None:
    values = read_checkpoint_weights(run)[1]
    try:
        model.set_weights(values)
    except ValueError as error:
        raise WeightsError(f"The weights of {run} do not fit its model: {error}") from error


def _rebuilt(run: InRun) -> tuple[Signature, keras.Model]:
    folder, config = run.folder, run.folder.config()
    settings = config.settings
    with user_code.importable(folder.code):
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
