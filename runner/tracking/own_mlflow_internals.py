"""The MLflow that the user's own code sees during a run.

It has a file store in a scratch folder, from which it can read back whatever it logs. That store
passes all values on to the run, and keeps its artifacts in the run's folder.
"""

# mypy: disable-error-code="no-untyped-call, misc, no-any-return"
import importlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import unquote, urlparse
from uuid import uuid4

import mlflow
from mlflow.artifacts import download_artifacts
from mlflow.entities import Metric
from mlflow.exceptions import MlflowException

from runner.config.tree import is_under
from runner.nn.internals import require, swapping
from runner.store.folder import Folder
from runner.store.logged import LOGGED_FILES, REGISTERED, Logged, Version, add_logged
from runner.utils.files import remove
from runner.utils.redaction import redact_values
from runner.utils.terminal import warn

Record = Callable[[int, dict[str, float]], None]

_private = partial(require, mlflow)
FileStore: Any = _private("mlflow.store.tracking.file_store:FileStore")
FileRegistry: Any = _private("mlflow.store.model_registry.file_store:FileStore")
ThreadLocalVariable = _private("mlflow.utils.thread_utils:ThreadLocalVariable")
fluent = _private("mlflow.tracking.fluent")
autologging_utils = _private("mlflow.utils.autologging_utils")
_TRACKING = "mlflow.tracking._tracking_service.utils"
_REGISTRY = "mlflow.tracking._model_registry.utils"
_EXPERIMENT = FileStore.DEFAULT_EXPERIMENT_ID


class _Store(FileStore):
    """It has one experiment, which answers to every name and id."""

    def __init__(self, scratch: str, folder: Folder, record: Record) -> None:
        for name in vars(_Store).keys() - vars(object).keys():
            if callable(vars(_Store)[name]):  # One that MLflow has renamed would never be called.
                _private(f"{FileStore.__module__}:FileStore.{name}")
        super().__init__(scratch)
        self._folder, self._record = folder, record
        self._files = folder.path.absolute() / LOGGED_FILES
        self._uses = Counter[str]()
        self._next_place: Path | None = None
        self.is_autologging = False
        """If so, the run has these metrics and this model already."""

    def get_experiment(self, experiment_id: Any) -> Any:
        return super().get_experiment(_EXPERIMENT)

    def get_experiment_by_name(self, experiment_name: str) -> Any:
        experiment = self.get_experiment(_EXPERIMENT)
        _private("_set_name", experiment)(experiment_name)
        return experiment

    def create_experiment(self, *args: Any, **kwargs: Any) -> str:
        return _EXPERIMENT

    def _get_experiment_path(self, experiment_id: Any, *args: Any, **kwargs: Any) -> Any:
        return super()._get_experiment_path(_EXPERIMENT, *args, **kwargs)

    def create_run(
        self, experiment_id: Any, user_id: Any, start_time: Any, tags: Any, run_name: Any
    ) -> Any:
        self._uses[""] += 1
        # A run for each fold gives its files the same names.
        self._next_place = self._files / (f"run_{count}" if (count := self._uses[""]) > 1 else "")
        if run_name and count == 1:
            add_logged(self._folder, {}, {"run_name": run_name})
        return super().create_run(_EXPERIMENT, user_id, start_time, tags, run_name)

    def _get_artifact_dir(self, experiment_id: Any, run_uuid: Any) -> str:
        assert self._next_place
        return self._next_place.as_uri()

    def create_logged_model(self, experiment_id: Any = None, name: Any = None, **rest: Any) -> Any:
        self._next_place = None
        if not self.is_autologging:
            self._uses[place := name or "model"] += 1
            count = self._uses[place]
            self._next_place = self._files / (f"{place}_{count}" if count > 1 else place)
        return super().create_logged_model(_EXPERIMENT, name, **rest)

    def _get_model_artifact_dir(self, experiment_id: str, model_id: str) -> str:
        if self._next_place:
            return self._next_place.as_uri()
        return super()._get_model_artifact_dir(experiment_id, model_id)

    def log_metric(self, run_id: str, metric: Any) -> None:
        self.log_batch(run_id, [metric], [], [])

    def log_param(self, run_id: str, param: Any) -> None:
        self.log_batch(run_id, [], [param], [])

    def _validate_new_param_value(self, *args: Any, **kwargs: Any) -> None:
        """A parameter may be given again, since a resume repeats a callback's start."""

    def log_batch(self, run_id: str, metrics: Any, params: Any, tags: Any) -> None:
        super().log_batch(run_id, metrics, params, tags)
        if params:
            add_logged(self._folder, {param.key: param.value for param in params}, {})
        if self.is_autologging:
            return
        line: dict[str, float] = {}
        for metric, following in zip(metrics, [*metrics[1:], None], strict=False):
            if not metric.key.startswith("system/"):  # The run measures the machine itself.
                line[metric.key] = float(metric.value)
            if not following or following.step != metric.step or following.key in line:
                self._record(int(metric.step), line)
                line = {}

    def log_batch_async(self, run_id: str, metrics: Any, params: Any, tags: Any) -> Any:
        self.log_batch(run_id, metrics, params, tags)  # At once, while its step is the present one.
        return _private("mlflow.utils.async_logging.run_operations:RunOperations")([])

    def _set_run_tag(self, run_info: Any, tag: Any) -> None:
        super()._set_run_tag(run_info, tag)
        key = "description" if tag.key == "mlflow.note.content" else tag.key
        if not key.startswith("mlflow."):
            add_logged(self._folder, {}, {key: str(tag.value)})


class _Registry(FileRegistry):
    """It writes its versions into the run's folder, from which the mirror registers them."""

    def __init__(self, scratch: str, folder: Folder) -> None:
        super().__init__(scratch)
        self._folder, self._files = folder, folder.path / LOGGED_FILES
        self._places: dict[tuple[str, str], str] = {}

    def save(self) -> None:
        """They take the place of an earlier start's, since a resume repeats the code."""
        found = sorted(self.search_model_versions(max_results=1000), key=lambda one: one.version)
        logged = Logged.read(self._folder)
        versions = list(map(self._keep, found))
        if self._places and versions != logged.versions:
            logged.model_copy(update={"versions": versions}).write(self._folder)
            for place in {old.place for old in logged.versions} - {new.place for new in versions}:
                remove(self._files / place)

    def _keep(self, found: Any) -> Version:
        if (key := (found.name, found.version)) not in self._places:
            # A copy, since a version must not change when the code logs that model again.
            place = f"{REGISTERED}/{uuid4().hex[:12]}"
            with tempfile.TemporaryDirectory() as scratch:
                copy = download_artifacts(
                    self.get_model_version_download_uri(*key), dst_path=scratch
                )
                shutil.copytree(copy, self._files / place)
            self._places[key] = place
        texts = redact_values({"description": found.description, "tags": found.tags})
        aliases, stage = self.get_model_version(*key).aliases, found.current_stage
        return Version(
            name=found.name, place=self._places[key], aliases=aliases, stage=stage, **texts
        )


class _WithFallback:
    """Our store. A call that names a run or a model from elsewhere goes to the user's own."""

    def __init__(self, ours: Any, open_theirs: Callable[..., Any], *address: Any, **more: Any):
        self._ours, self._open_theirs = ours, partial(open_theirs, *address, **more)

    def __getattr__(self, name: str) -> Any:
        if not callable(method := getattr(self._ours, name)):
            return method

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                answer = method(*args, **kwargs)
            except MlflowException as error:
                # Without an address, MLflow would make a database in the working folder.
                is_there = mlflow.is_tracking_uri_set() or os.path.exists("mlflow.db")
                if error.error_code != "RESOURCE_DOES_NOT_EXIST" or not is_there:
                    raise
            else:
                if isinstance(self._ours, _Registry) and not name.startswith(("get", "search")):
                    self._ours.save()
                return answer
            return getattr(self._open_theirs(), name)(*args, **kwargs)

        return call


@contextmanager
def logging_into(folder: Folder, record: Record, is_in_stage: Callable[[], bool]) -> Iterator[None]:
    """Send MLflow's calls to a run. A run that is active hands on its parameters and tags."""
    outer = None
    if active := mlflow.active_run():
        with suppress(MlflowException):
            outer = mlflow.get_run(active.info.run_id).data
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(".trialrun-store"))
        with patch.dict(os.environ, MLFLOW_ALLOW_FILE_STORE="true"):
            store = _Store(f"{scratch}/runs", folder, record)
            registry = _Registry(f"{scratch}/registry", folder)
        for stores, ours in (
            (_private(f"{_TRACKING}:_tracking_store_registry"), store),
            (_private(f"{_REGISTRY}:_get_store_registry")(), registry),
        ):
            opened = partial(_WithFallback, ours, stores.get_store)
            stack.enter_context(patch.object(stores, "get_store", opened))
        stack.enter_context(_with_fresh_state())
        stack.enter_context(_with_light_autolog(store, folder))
        stack.enter_context(_with_tables_begun_anew(store, is_in_stage))
        if active:
            mlflow.start_run()
        if outer:
            mlflow.log_params(outer.params)
            mlflow.set_tags({k: v for k, v in outer.tags.items() if not k.startswith("mlflow.")})
        try:
            yield
        finally:
            while mlflow.active_run():
                mlflow.end_run()


@contextmanager
def _with_fresh_state() -> Iterator[None]:
    """No run is active at first. Afterwards, MLflow's global state is as it was."""
    environment = {name: os.environ[name] for name in os.environ if name.startswith("MLFLOW_")}
    fresh = {
        "_active_run_stack": ThreadLocalVariable(list),
        "_last_active_run_id": ThreadLocalVariable(lambda: None),
        "_last_logged_model_id": ThreadLocalVariable(lambda: None),
        "_ACTIVE_MODEL_CONTEXT": ThreadLocalVariable(_private("ActiveModelContext", fluent)),
    }
    for name in fresh:
        _private(name, fluent)
    tracking, registry = _private(_TRACKING), _private(_REGISTRY)
    with (
        swapping(fluent, fresh | {"_active_experiment_id": None}),
        swapping(tracking, {"_tracking_uri": vars(tracking).get("_tracking_uri")}),
        swapping(registry, {"_registry_uri": vars(registry).get("_registry_uri")}),
    ):
        os.environ.pop("MLFLOW_RUN_ID", None)
        try:
            yield
        finally:
            for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
                del os.environ[name]
            os.environ.update(environment)


def _with_tables_begun_anew(store: _Store, is_in_stage: Callable[[], bool]) -> Any:
    """`log_table` appends. A resume repeats all that is outside `fit`, which must not add rows."""
    append, begun = mlflow.MlflowClient.log_table, set()

    def log_table(client: Any, run_id: str, data: Any, artifact_file: str) -> None:
        if (run_id, artifact_file) not in begun and not is_in_stage():
            with suppress(MlflowException):  # The run is another store's.
                files = Path(unquote(urlparse(store.get_run(run_id).info.artifact_uri).path))
                if (table := files / artifact_file) in files.rglob("*.*"):
                    table.unlink()
        begun.add((run_id, artifact_file))
        append(client, run_id, data, artifact_file)

    return patch.object(mlflow.MlflowClient, "log_table", log_table)


@contextmanager
def _with_light_autolog(store: _Store, folder: Folder) -> Iterator[None]:
    """Keras's autolog wraps `fit` as `_autolog_fit` does. Every autolog ends with the run."""
    safety = _private("mlflow.utils.autologging_utils.safety")
    apply = _private("_wrap_patch", safety)
    configs = _private("AUTOLOGGING_INTEGRATIONS", autologging_utils)
    before = dict(configs)

    def apply_ours(owner: Any, name: str, replacement: Any, *rest: Any) -> Any:
        def fit(model: Any, *args: Any, **kwargs: Any) -> Any:
            train = partial(super(owner, model).fit, *args, **kwargs)
            return _autolog_fit(store, folder, model, train, kwargs)

        if name != "fit" or not owner.__module__.startswith("keras."):
            return apply(owner, name, replacement, *rest)
        stack.enter_context(patch.object(owner, name, fit))  # MLflow cannot undo two patches.
        return apply(owner, name, fit, *rest)

    with (
        ExitStack() as stack,
        patch.object(safety, "_wrap_patch", apply_ours),
        patch.dict(_private("mlflow.utils.import_hooks:_post_import_hooks")),
    ):
        try:
            yield
        finally:
            for name in reversed(
                [name for name in configs if configs[name] is not before.get(name)]
            ):
                _private("revert_patches", safety)(name)
                configs[name] = {}


def _autolog_fit(
    store: _Store, folder: Folder, model: Any, train: Callable[[], Any], arguments: dict[str, Any]
) -> Any:
    """MLflow's autolog, without the callbacks and the subprocess that repeat what the run does."""
    flavors = ("tensorflow", "keras")
    flavor = next((f for f in flavors if not autologging_utils.autologging_is_disabled(f)), None)
    if flavor is None:
        return train()
    option = partial(autologging_utils.get_autologging_config, flavor)
    typed = folder.config().settings.pinned.given
    with nullcontext(mlflow.active_run()) if mlflow.active_run() else mlflow.start_run() as run:
        assert run
        mlflow.set_tags(option("extra_tags") or {})
        # Where a setting was typed, the script's own value is not the one that trains.
        if not any(is_under(key, "train") for key in typed):
            mlflow.log_params({k: v for k, v in arguments.items() if isinstance(v, int | float)})
        if model.optimizer and not any(is_under(key, "optimizer", "decay") for key in typed):
            prefix = "opt" if flavor == "tensorflow" else "optimizer"
            mlflow.log_params({f"{prefix}_{k}": v for k, v in model.optimizer.get_config().items()})
        history = train()
        with (
            patch.object(store, "is_autologging", True),
            # It reads the metadata of every installed package.
            patch("mlflow.utils.environment.warn_dependency_requirement_mismatches", create=True),
        ):
            try:
                for name, values in history.history.items():
                    for epoch, value in zip(history.epoch, values, strict=False):
                        store.log_metric(run.info.run_id, Metric(name, float(value), 0, epoch))
                if option("log_models", True):
                    library = importlib.import_module(f"mlflow.{flavor}")
                    library.log_model(
                        model,
                        name="model",
                        pip_requirements=[flavor],
                        registered_model_name=option("registered_model_name"),
                    )
            except Exception as error:  # As in MLflow, autolog never ends a script.
                warn(f"MLflow's autolog failed, which leaves the run's own record whole: {error}")
    return history
