"""Logging a run's model for MLflow, without importing TensorFlow as `mlflow.keras` does."""

import hashlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, Run
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec

from runner import errors, serving
from runner.config.tree import to_yaml
from runner.core import batch
from runner.serving.signature import Signature
from runner.store.folder import MODEL, SAVED_MODEL, SIGNATURE, Folder
from runner.tracking.ownership import OWNER_TAG, REGISTERED_TAG, is_our_model
from runner.tracking.store import delete_artifacts

_SERVING_NEEDS = ("chardet>=7.8", "pandas", "pillow", "pyarrow", "python-calamine", "zstandard")


def log_model(client: MlflowClient, run: Run, folder: Folder, step: int) -> None:
    """Log the folder's model for a run, in place of any logged for it before."""
    run_id, experiment = run.info.run_id, run.info.experiment_id
    delete_models(client, run)
    logged = client.create_logged_model(
        experiment, "model", source_run_id=run_id, tags={OWNER_TAG: "true"}
    )
    with tempfile.TemporaryDirectory() as staging:
        _write_package(Path(staging), folder, Model(run_id=run_id, model_id=logged.model_id))
        client.log_model_artifacts(logged.model_id, staging)
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step)])
    client.finalize_logged_model(logged.model_id, "READY")


def delete_models(client: MlflowClient, run: Run) -> None:
    """Delete the models that we logged for a run, except any that someone may be serving."""
    for model in models_of(client, run):
        if REGISTERED_TAG not in model.tags and not _registered_names(client, model):
            delete_artifacts(client, model.artifact_location)
            client.delete_logged_model(model.model_id)


def register_model(client: MlflowClient, run: Run, name: str) -> None:
    """Make the run's newest model a version of `name`, unless it is one."""
    if not (models := models_of(client, run)):  # Someone has deleted it in MLflow.
        return
    model, run_id = models[0], run.info.run_id
    client.set_logged_model_tags(model.model_id, {REGISTERED_TAG: name})
    try:
        client.create_registered_model(name)
    except MlflowException:
        client.get_registered_model(name)  # Any failure but that it exists comes up again here.
    if name not in _registered_names(client, model):
        # Not `models:/ID`, which MLflow looks up in the process's default store, not the client's.
        client.create_model_version(name, model.artifact_location, run_id, model_id=model.model_id)


def _registered_names(client: MlflowClient, model: LoggedModel) -> set[str]:
    versions = client.search_model_versions(f"run_id = '{model.source_run_id}'")
    return {version.name for version in versions if model.model_id in str(version.source)}


def models_of(client: MlflowClient, run: Run) -> list[LoggedModel]:
    """The models that trialrun logged for a run, newest first."""
    query = f"source_run_id = '{run.info.run_id}'"
    found = client.search_logged_models([run.info.experiment_id], query)
    uri = client.tracking_uri
    ours = [model for model in found if is_our_model(model.tags, model.artifact_location, uri)]
    return sorted(ours, key=lambda model: -model.creation_timestamp)


def _write_package(package: Path, folder: Folder, model: Model) -> None:
    versions = folder.provenance().versions
    (package / "data").mkdir()
    for name in (MODEL, SIGNATURE):
        shutil.copyfile(folder.path / name, package / "data" / name)
    if (folder.path / SAVED_MODEL).is_dir():
        shutil.copytree(folder.path / SAVED_MODEL, package / "data" / SAVED_MODEL)
    code_package = _copy_serving_code(package / "code")
    pinned = (name for name in ("mlflow", "tensorflow", "keras") if name in versions)
    requirements = [*(f"{name}=={versions[name]}" for name in pinned), *_SERVING_NEEDS]
    (package / "requirements.txt").write_text("\n".join(requirements) + "\n")
    environment = {
        "python": versions["python"],
        "build_dependencies": ["pip"],
        "dependencies": ["-r requirements.txt"],
    }
    (package / "python_env.yaml").write_text(to_yaml(environment))
    conda = {
        "name": "model",
        "dependencies": [f"python={versions['python']}", "pip", {"pip": requirements}],
    }
    (package / "conda.yaml").write_text(to_yaml(conda))

    signature = Signature.from_json((folder.path / SIGNATURE).read_bytes(), folder.path)
    model.signature = _schemas(signature)
    model.metadata = {"classes": signature.classes}
    if columns := signature.encoding.get("columns"):
        model.metadata["columns"] = {column["name"]: column["kind"] for column in columns}
    if "fields" in signature.inputs:
        inputs = signature.input_fields.values()
        model.metadata["inputs"] = {one["name"]: [one["dtype"], one["shape"]] for one in inputs}
    model.add_flavor(
        "keras",
        data="data",
        keras_version=versions["keras"],
        keras_backend="tensorflow",
        save_exported_model=False,
    )
    if signature.output_fields:  # A model without `call` has nothing to serve.
        model.add_flavor(
            "python_function",
            loader_module=f"{code_package}.serving.pyfunc",
            code="code",
            data="data",
            python_version=versions["python"],
            env={"virtualenv": "python_env.yaml", "conda": "conda.yaml"},
        )
    model.save(str(package / "MLmodel"))


def _copy_serving_code(code: Path) -> str:
    """Copy the serving code into a package under `code`, and return the package's name.

    Python imports a name once per process, so models may share a name only if they share the code.
    """
    into = code / "unnamed"
    shutil.copytree(
        serving.__path__[0], into / "serving", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copyfile(errors.__file__, into / "errors.py")
    (into / "core").mkdir()
    shutil.copyfile(batch.__file__, into / "core" / "batch.py")
    for package in (into, into / "core"):
        (package / "__init__.py").touch()
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, into.rglob("*"))):
        digest.update(f"{file.relative_to(into)}\0".encode())
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    name = f"trialrun_model_{digest.hexdigest()[:16]}"
    into.rename(code / name)
    return name


def _schemas(signature: Signature) -> ModelSignature | None:
    """Only where MLflow's check of the input would refuse nothing that `predict` takes."""
    # A table's columns would need AnyType, with which MLflow's server cannot read a CSV request.
    if signature.encoding["kind"] != "tensors" or "fields" in signature.outputs:
        return None
    inputs, outputs = (
        Schema([TensorSpec(np.dtype(side["dtype"]), (-1, *side["shape"]))])
        for side in (signature.inputs, signature.outputs)
    )
    return ModelSignature(inputs, outputs)
