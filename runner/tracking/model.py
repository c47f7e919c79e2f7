"""Logging a run's model for MLflow, without importing TensorFlow as `mlflow.keras` does."""

import json
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec
from mlflow.utils.mlflow_tags import MLFLOW_MODEL_VERSIONS

from runner.config.tree import to_yaml
from runner.serving.signature import TEXT_OPS, Signature
from runner.store import journal, migrate, outgoing, provenance
from runner.store.folder import MODEL, SAVED_MODEL, SIGNATURE, Folder
from runner.store.logged import Logged, Version
from runner.tracking import description
from runner.tracking.mlflow_internals import artifact_repository, as_default_store
from runner.tracking.model_code import find_modules, find_requirements, write_code
from runner.tracking.ownership import OWNER_TAG, is_our_model
from runner.tracking.runs import Record, Runs, local_folder
from runner.tracking.store import delete_artifacts, where_allowed
from runner.tracking.transfer import as_metrics
from runner.utils.files import replacing

_ARTIFACT, _ARTIFACT_NAME = "model", re.compile(r"model(-\d+)?")
_OUTDATED_TAG = "trialrun.outdated"


class Models:
    """The models of one store. A server older than MLflow 3 keeps each as its run's artifact."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self.artifact: str | None = None
        """The name of the last model that had to be logged as an artifact."""

    def log(self, run: Record, folder: Folder, step: int) -> str:
        """Log the folder's model for a run. Returns its id, or its artifact's name."""
        client = self._runs.client
        if self._find_logged(run) is None:
            # Writing over the last one needs no right to delete. A registered one keeps its files.
            names = self._artifacts(run) or [_ARTIFACT]
            name = f"{_ARTIFACT}-{len(names) + 1}" if self._versions(run, names[-1]) else names[-1]
            self._upload(f"{run.artifacts}/{name}", folder, Model(name, run.id))
            self.artifact = name
            return name
        config, origin = folder.config(), folder.provenance()
        settings = description.parameters(config, origin, Logged.read(folder))
        settings |= description.changed_settings(config, origin)
        name = re.sub(r"[/:.%'\"]", "-", folder.result().id)  # MLflow refuses these.
        logged = client.create_logged_model(
            run.experiment, name, run.id, {OWNER_TAG: "true"}, settings
        )
        id = str(logged.model_id)
        self._upload(logged.artifact_location, folder, Model(None, run.id, model_id=id))
        client.log_batch(run.id, list(as_metrics(_scores(folder, step), id)), synchronous=True)
        client.log_outputs(run.id, [LoggedModelOutput(id, step)])
        client.finalize_logged_model(id, "READY")
        return id

    def mark_outdated(self, run: Record) -> None:
        if model := self._find_present(run):
            self._runs.client.set_logged_model_tags(model.model_id, {_OUTDATED_TAG: "true"})

    def retire(self, run: Record, but: str | None = None) -> None:
        """Mark the models that we logged for a run as outdated, and delete them where allowed.

        One that someone has registered, tagged or described stays.
        """
        client, logged = self._runs.client, self._find_logged(run)
        if logged is None:
            for name in self._artifacts(run)[-1:]:
                if name != but and not self._versions(run, name):
                    with where_allowed():
                        delete_artifacts(client, run.artifacts, name)
            return
        for model in (model for model in logged if model.model_id != but):
            client.set_logged_model_tags(model.model_id, {_OUTDATED_TAG: "true"})
            is_edited = model.tags.keys() - {OWNER_TAG, _OUTDATED_TAG}
            if not (is_edited or self._versions(run, model.model_id)):
                with where_allowed():
                    client.delete_logged_model(model.model_id)
                    delete_artifacts(client, model.artifact_location)

    def register(self, run: Record, name: str) -> None:
        """Make the run's present model a version of `name`, unless it is one."""
        client, model = self._runs.client, self._find_present(run)
        if (location := self.location(run)) is None:  # Someone has deleted it in MLflow.
            return
        id = model.model_id if model else None
        if name in self._versions(run, id or location.rpartition("/")[2]):
            return
        if package := local_folder(location):  # Saving over the run's file must not change it.
            with replacing(file := package / "data" / MODEL) as own:
                shutil.copyfile(file, own)
        # The UI links a version to its model by this source, and back by the tag below.
        version = self._add_version(run, name, f"models:/{id}" if id else location, model_id=id)
        if model:
            versions = json.loads(model.tags.get(MLFLOW_MODEL_VERSIONS, "[]"))
            versions.append({"name": name, "version": version})
            client.set_logged_model_tags(
                model.model_id, {MLFLOW_MODEL_VERSIONS: json.dumps(versions)}
            )

    def register_artifact(self, run: Record, wanted: Version) -> None:
        """Repeat what the user's code did in the registry that it sees."""
        client, name, source = self._runs.client, wanted.name, f"{run.artifacts}/{wanted.place}"
        if self._versions(run, wanted.place.rpartition("/")[2]):
            return
        version = self._add_version(
            run, name, source, tags=wanted.tags, description=wanted.description
        )
        for alias in wanted.aliases:
            client.set_registered_model_alias(name, alias, version)
        if wanted.stage != "None":
            client.transition_model_version_stage(name, version, wanted.stage)

    def location(self, run: Record) -> str | None:
        """Where the files of the run's present model are, if it has one."""
        if model := self._find_present(run):
            return str(model.artifact_location)
        return next((f"{run.artifacts}/{name}" for name in self._artifacts(run)[-1:]), None)

    def is_serving_files_of(self, run: Record) -> bool:
        """Whether a registered model lies among the run's own artifacts."""
        return bool(self._versions(run, run.id))

    def _add_version(self, run: Record, name: str, source: str, **details: Any) -> str:
        client = self._runs.client
        try:
            client.create_registered_model(name)
        except MlflowException:
            client.get_registered_model(name)  # Any failure but that it exists comes up again here.
        with as_default_store(client.tracking_uri):
            return str(client.create_model_version(name, source, run.id, **details).version)

    def _find_present(self, run: Record) -> LoggedModel | None:
        logged = self._find_logged(run) or ()
        whole = (model for model in logged if model.status == LoggedModelStatus.READY)
        return next((model for model in whole if _OUTDATED_TAG not in model.tags), None)

    def _artifacts(self, run: Record) -> list[str]:
        """The names of the models among a run's artifacts, the oldest first."""
        listed = artifact_repository(run.artifacts, self._runs.client.tracking_uri).list_artifacts()
        names = (entry.path for entry in listed if _ARTIFACT_NAME.fullmatch(entry.path))
        return sorted(names, key=lambda name: (len(name), name))

    def _find_logged(self, run: Record) -> list[LoggedModel] | None:
        """The models that trialrun logged for a run, newest first. None if the server has none."""
        client, query = self._runs.client, f"source_run_id = '{run.id}'"
        try:
            found = client.search_logged_models([run.experiment], query)
        except MlflowException as error:
            if error.error_code == "ENDPOINT_NOT_FOUND":
                return None
            raise
        uri = client.tracking_uri
        ours = [model for model in found if is_our_model(model.tags, model.artifact_location, uri)]
        for model in ours:
            if OWNER_TAG not in model.tags:
                with suppress(MlflowException):  # Not everyone who may read it may tag it.
                    client.set_logged_model_tags(model.model_id, {OWNER_TAG: "true"})
        return sorted(ours, key=lambda model: -model.creation_timestamp)

    def _versions(self, run: Record, model: str) -> set[str]:
        """The registered names of a model, given by a part of its source, such as its id."""
        versions = self._runs.client.search_model_versions(f"run_id = '{run.id}'")
        return {version.name for version in versions if model in str(version.source).split("/")}

    def _upload(self, location: str, folder: Folder, model: Model) -> None:
        with tempfile.TemporaryDirectory() as staging:
            package = Path(staging)
            _write_package(package, folder, model)
            files = filter(Path.is_file, package.rglob("*"))
            self._runs.upload(location, {str(file.relative_to(package)): file for file in files})


def _scores(folder: Folder, step: int) -> list[journal.Entry]:
    """What the best weights scored. The run has these very points, so it gets no new ones."""
    found = {}
    for entry in sorted(journal.read(folder.journal), key=lambda entry: entry.step):
        for name, value in entry.metrics.items():
            section = name.partition("/")[0]
            if section in ("test", "best") or (section == "val" and entry.step == step):
                found[name] = replace(entry, metrics={name: value})
    return list(found.values())


def _write_package(package: Path, folder: Folder, model: Model) -> None:
    versions = provenance.versions() | folder.provenance().versions
    (package / "data").mkdir()
    file = outgoing.screen_model(folder.path / MODEL, package / "data")
    if file.parent == folder.path:
        (package / "data" / MODEL).symlink_to(file.absolute())
    screened = outgoing.screen_model(folder.path / SIGNATURE, package / "data")
    signature = migrate.signature(screened.read_bytes(), folder.path)
    (package / "data" / SIGNATURE).write_text(signature.to_json(), "utf-8")
    if (folder.path / SAVED_MODEL).is_dir():
        shutil.copytree(folder.path / SAVED_MODEL, package / "data" / SAVED_MODEL)
    modules = find_modules(signature)
    code_package = write_code(modules, package / "code")
    pinned = (name for name in ("mlflow", "tensorflow", "keras") if name in versions)
    requirements = [*(f"{name}=={versions[name]}" for name in pinned), *find_requirements(modules)]
    if TEXT_OPS in signature.settings:
        requirements.append(f"tensorflow-text=={signature.settings[TEXT_OPS]}")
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

    model.signature = _schemas(signature)
    model.metadata = {"classes": signature.classes}
    if columns := signature.encoding.get("columns"):
        model.metadata["columns"] = {column["name"]: column["kind"] for column in columns}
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


def _schemas(signature: Signature) -> ModelSignature | None:
    """Only where MLflow's check of the input would refuse nothing that `predict` takes."""
    # A table's columns would need AnyType, with which MLflow's server cannot read a CSV request.
    if signature.encoding["kind"] != "tensors" or not signature.gives_one_array:
        return None
    inputs, outputs = (
        Schema([TensorSpec(np.dtype(side["dtype"]), (-1, *side["shape"]))])
        for side in (signature.inputs, signature.outputs)
    )
    return ModelSignature(inputs, outputs)
