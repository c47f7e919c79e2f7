"""Loading a trained network and its signature from a run or a file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.artifacts import networks, packages
from runner.artifacts.references import InRun, Location
from runner.artifacts.signature import signature_of, spec_of
from runner.artifacts.tensors import checkpointed
from runner.core.source import Array
from runner.core.spec import Spec
from runner.errors import WeightsError
from runner.factory.network import float32_model
from runner.factory.parts import context_of, new_task, open_source
from runner.factory.validation import ending_of, require_fit, require_usable
from runner.nn.graphs import Graphs
from runner.serving.signature import Signature
from runner.store.folder import MODEL, SAVED_MODEL, SIGNATURE, Folder
from runner.utils import user_code
from runner.utils.user_code import is_ours


@dataclass(frozen=True)
class Trained:
    signature: Signature
    graph: Callable[[Any], Any] | None
    """The network as a function of tensors. LiteRT has none."""
    model: keras.Model | None = None
    interpreter: Callable[[Array], Array] | None = None
    folder: Folder | None = None

    @classmethod
    def of_keras(
        cls, signature: Signature, model: keras.Model, folder: Folder | None = None
    ) -> "Trained":
        return cls(signature, lambda inputs: model(inputs, training=False), model, folder=folder)

    @cached_property
    def network(self) -> Callable[[Array], Array]:
        if self.interpreter:
            return self.interpreter
        graphs = Graphs(lambda batch: tf.cast(self.graph(batch["inputs"]), tf.float32))  # type: ignore[misc]
        return lambda inputs: np.asarray(graphs({"inputs": inputs}))

    @property
    def spec(self) -> Spec:
        return spec_of(self.signature)


def load(location: Location, *, may_build: bool = True) -> Trained:
    """With `may_build`, a run whose stored files do not suffice is rebuilt from its config."""
    if isinstance(location, InRun):
        return _from_run(location, may_build)
    kind = packages.kind_of(location)
    if kind == "archive":
        return _from_folder(packages.unpacked(location))
    signature = None if kind in ("weights", "checkpoint") else packages.signature_in(location)
    if kind == "keras":
        model = networks.load_keras(location)
        return Trained.of_keras(signature or _bare_signature(model, location), model)
    if signature is None:
        raise WeightsError(
            f"{location} has no network that trialrun exported. Weights alone can only start a "
            "run, with train.init_from."
        )
    if kind == "litert":
        return Trained(signature, None, interpreter=networks.LiteRt(location))
    return Trained(signature, networks.load_saved_model(location))


def _read_signature(folder: Path) -> Signature:
    return Signature.from_json((folder / SIGNATURE).read_bytes(), folder)


def _from_folder(folder: Path) -> Trained:
    if (folder / SAVED_MODEL).is_dir():
        return Trained(_read_signature(folder), networks.load_saved_model(folder / SAVED_MODEL))
    return Trained.of_keras(_read_signature(folder), networks.load_keras(folder / MODEL))


def _from_run(run: InRun, may_build: bool) -> Trained:
    folder, file = run.folder, run.folder.path / MODEL
    # A run that is being made longer still has the model of its earlier end.
    is_stored = run.moment == "best" and folder.result().status.is_final and file.is_file()
    if file.is_file() and not networks.needs_code(file):
        signature, model = _read_signature(folder.path), networks.load_keras(file)
    elif may_build:
        signature, model = _rebuilt(folder)
        is_stored = False
    elif is_stored:
        return _from_folder(folder.path)
    else:
        raise WeightsError(
            f"{run} has no stored network that loads without building its config. Export it as an "
            "archive first."
        )
    if not is_stored:
        values = checkpointed(run)[1]
        try:
            model.set_weights(values)
        except ValueError as error:
            raise WeightsError(f"The weights of {run} do not fit its model: {error}") from error
    return Trained.of_keras(signature, model, folder)


def _rebuilt(folder: Folder) -> tuple[Signature, keras.Model]:
    config = folder.config()
    settings = config.settings
    with user_code.importable(folder.code):
        if (folder.path / SIGNATURE).is_file():
            signature = _read_signature(folder.path)
            return signature, float32_model(settings, spec_of(signature))
        # A run of the first release has no signature, so only its data can tell.
        source = open_source(settings.data, context_of(settings, settings.pinned.data))
        require_usable(settings, source)
        model, task = float32_model(settings, source.spec), new_task(settings.task, source.spec)
        require_fit(
            model, source.spec, task, may_end_in_activation=not is_ours(settings.model.target)
        )
        return signature_of(config, source, task), model


def _bare_signature(model: keras.Model, file: Path) -> Signature:
    """A signature for a Keras file from elsewhere: it takes tensors and predicts classes."""
    if len(getattr(model, "inputs", ())) != 1 or len(model.outputs) != 1:
        raise WeightsError(f"{file} must have one input and one output.")
    (inputs,), (outputs,) = model.inputs, model.outputs
    return Signature(
        inputs={"dtype": inputs.dtype, "shape": inputs.shape[1:]},
        outputs={"dtype": "float32", "shape": outputs.shape[1:]},
        classes=list(map(str, range(max(2, outputs.shape[-1])))),
        decoding={
            "kind": "class",
            "from_logits": ending_of(model, inputs.shape[1:], inputs.dtype) in (None, "rectifier"),
        },
        settings={"is_foreign": True},
    )
