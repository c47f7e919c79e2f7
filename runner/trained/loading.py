"""From a location to a network with its signature."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner import user_code
from runner.errors import WeightsError
from runner.record.folder import MODEL, SAVED_MODEL, SIGNATURE, Folder
from runner.serving.signature import Signature
from runner.source import Array
from runner.spec import Spec
from runner.trained import networks, packages
from runner.trained.location import InRun, Location
from runner.trained.signing import spec_of
from runner.trained.tensors import checkpointed
from runner.training.graphs import Graphs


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
    from runner.run.build import build
    from runner.run.network import float32_model

    config = folder.config()
    with user_code.importable(folder.code):
        if (folder.path / SIGNATURE).is_file():
            signature = _read_signature(folder.path)
        else:  # Only the data can tell.
            on_cpu = config.on_backend("runner.backends.local.cpu")
            signature = build(on_cpu, is_at_start=False).signature
        return signature, float32_model(config.settings, spec_of(signature))


def _bare_signature(model: keras.Model, file: Path) -> Signature:
    """For a Keras file from elsewhere: tensors in, and its outputs taken for classes."""
    from runner.run.fitting import ending_of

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
