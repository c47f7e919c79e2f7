"""Logging `model.keras` as an MLflow model, without importing TensorFlow as `mlflow.keras` does."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Run
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec

from runner.config.tree import to_yaml
from runner.record.folder import MODEL, SIGNATURE, Folder
from runner.tracking.store import delete_artifacts


def log_model(client: MlflowClient, run: Run, folder: Folder, step: int) -> None:
    """Log the folder's model for a run, in place of any logged for it before."""
    run_id, experiment = run.info.run_id, run.info.experiment_id
    delete_models(client, run)
    logged = client.create_logged_model(experiment, "model", source_run_id=run_id)
    with tempfile.TemporaryDirectory() as staging:
        _write_package(Path(staging), folder, Model(run_id=run_id, model_id=logged.model_id))
        client.log_model_artifacts(logged.model_id, staging)
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step)])
    client.finalize_logged_model(logged.model_id, "READY")


def delete_models(client: MlflowClient, run: Run) -> None:
    query = f"source_run_id = '{run.info.run_id}'"
    for model in client.search_logged_models([run.info.experiment_id], query):
        delete_artifacts(client, model.artifact_location)
        client.delete_logged_model(model.model_id)


def _write_package(package: Path, folder: Folder, model: Model) -> None:
    versions = folder.origin().versions
    (package / "data").mkdir()
    shutil.copyfile(folder.path / MODEL, package / "data" / MODEL)
    requirements = [
        f"{name}=={versions[name]}"
        for name in ("mlflow", "tensorflow", "keras")
        if name in versions
    ]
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

    signature = json.loads((folder.path / SIGNATURE).read_text("utf-8"))
    inputs, outputs = (
        Schema([TensorSpec(np.dtype(signature[side]["dtype"]), (-1, *signature[side]["shape"]))])
        for side in ("inputs", "outputs")
    )
    model.signature = ModelSignature(inputs, outputs)
    model.metadata = {"classes": signature["classes"]}
    model.add_flavor(
        "keras",
        data="data",
        keras_version=versions["keras"],
        keras_backend="tensorflow",
        save_exported_model=False,
    )
    model.add_flavor(
        "python_function",
        loader_module="mlflow.keras",
        python_version=versions["python"],
        env={"virtualenv": "python_env.yaml", "conda": "conda.yaml"},
    )
    model.save(str(package / "MLmodel"))
