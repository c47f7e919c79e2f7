"""`trialrun.run`, `sweep` and `load`."""

import shlex
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.artifacts.model import Model
from runner.artifacts.references import InRun, find_model, passed_models
from runner.config.compose import Composer
from runner.config.config import single_run
from runner.config.overrides import key_of, spell
from runner.config.script import take_script
from runner.core.status import Status
from runner.errors import ConfigError
from runner.run import launch as runs
from runner.store import journal
from runner.store.folder import Folder
from runner.store.home import Home
from runner.store.result import Best, Gain, Result
from runner.sweep import driver as sweeps
from runner.sweep.results import trial_records
from runner.sweep.trial_table import read_trial_table
from runner.usercode.caller import leaving_no_trace
from runner.usercode.passed import InlineObjects
from runner.utils.environment import default_home, local_path
from runner.utils.files import explaining_the_disk
from runner.utils.terminal import warn

if TYPE_CHECKING:
    import pandas

Overrides = str | Sequence[str] | Mapping[str, Any]
Hooks = Sequence[Any] | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """How a run ended. The same is in the `result.json` of its folder."""

    id: str
    folder: Path | None
    """None only for `debug=quick`."""
    status: Status
    reason: str
    step: int
    overrides: list[str]
    metrics: dict[str, float | None]
    """The last value of each metric. One that is not finite is None."""
    best: Best
    weights_sha256: str | None

    @property
    def history(self) -> "pandas.DataFrame":
        """A row for each step at which something was logged, and a column for each metric."""
        import pandas

        entries = journal.read(Folder(self.folder).journal) if self.folder else ()
        return pandas.DataFrame(journal.curves(entries)).sort_index().rename_axis("step")


def _run_result(folder: Folder | None, result: Result) -> RunResult:
    stored: dict[str, Any] = dict(result) | {"folder": folder and folder.path}
    return RunResult(**{name: stored[name] for name in RunResult.__dataclass_fields__})


@dataclass(frozen=True, kw_only=True, eq=False)
class SweepResult:
    """How a sweep ended."""

    id: str
    folder: Path
    status: Status
    reason: str
    trials: "pandas.DataFrame"
    """A row for each trial, with the columns of `trials.csv`."""
    best_settings: dict[str, Any] | None
    """The swept settings of the best config."""
    best_value: float | None
    """Its objective, as a mean over the seeds."""
    best_trial: RunResult | None
    gain: Gain
    """What a search has gained over the config as it stands."""


@explaining_the_disk()
@leaving_no_trace()
def run(
    overrides: Overrides = (),
    *,
    model: Any = None,
    data: Any = None,
    hooks: Hooks = (),
    config_dir: str | Path | None = None,
) -> RunResult:
    """Train one run in this process, as `trialrun OVERRIDES` would.

    `model` is a function that makes a Keras model, or a model, which is trained in place. `data` is
    a function, or what it would return. `hooks` are Keras callbacks or hooks.

    A bad setting raises a `TrialrunError`. A run that diverges or pauses returns with that status.
    """
    script, typed = take_script(_words(overrides))
    composer = Composer(config_dir, script)
    with composer.naming_files(), _passing(typed, model, data, hooks) as words:
        config = single_run(composer, words)
        folder, result = runs.start(config, words, print_id=False)
        if folder and _is_built(model) and result.status.is_success and result.best.step:
            _give_weights(model, folder)
    _pass_on_interruption(result)
    return _run_result(folder, result)


@explaining_the_disk()
@leaving_no_trace()
def sweep(
    overrides: Overrides = (),
    *,
    model: Any = None,
    data: Any = None,
    hooks: Hooks = (),
    config_dir: str | Path | None = None,
) -> SweepResult:
    """Run a sweep in worker processes, as `trialrun -m OVERRIDES` would.

    `model`, `data` and `hooks` are as for `run`, except that `model` must be a function.

    A bad setting raises a `TrialrunError`. Trials that fail are in the result with their reasons.
    """
    import pandas

    script, typed = take_script(_words(overrides, sweeping=True))
    if "sweep.dry_run=true" in map(str.lower, typed):
        raise ConfigError("A dry run has no result to return. Use trialrun -m on the command line.")
    if _is_built(model):
        raise ConfigError("Each trial needs a model of its own. Pass a function that builds one.")
    composer = Composer(config_dir, script)
    with composer.naming_files(), _passing(typed, model, data, hooks) as words:
        folder = sweeps.start(composer, words, print_id=False)
    assert folder
    state = folder.state()
    _pass_on_interruption(state)
    best = folder.trial(state.winner.trial) if state.winner else None
    return SweepResult(
        id=state.id,
        folder=folder.path,
        status=state.status,
        reason=state.reason,
        trials=pandas.DataFrame(trial_records(read_trial_table(folder))),
        best_settings=state.winner.settings if state.winner else None,
        best_value=state.best.value,
        best_trial=_run_result(best, best.result()) if best else None,
        gain=state.gain,
    )


@leaving_no_trace()
def load(
    ref: str | Path, *, home: str | Path | None = None, trust: bool = False, model: Any = None
) -> Model:
    """The model of a run or a sweep, in an exported file, or at a URL. `trust` is `--trust`.

    `model` is as for `run`, and gets the run's weights. It is for one that cannot be built again.
    """
    root = local_path("home", str(home)) if home else default_home()
    location = find_model(Home(root), str(ref), trust=trust)
    from runner.artifacts import loading

    return Model(loading.load(location, trust=trust, given=model), trust=trust)


def _words(overrides: Overrides, *, sweeping: bool = False) -> list[str]:
    if not isinstance(overrides, Mapping):
        return shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    # In a sweep, text is read as if typed, since that is how a set of values is given.
    return [
        f"{key}={value if sweeping and isinstance(value, str) else spell(value)}"
        for key, value in overrides.items()
    ]


@contextmanager
def _passing(typed: list[str], model: Any, data: Any, hooks: Hooks) -> Iterator[list[str]]:
    """Give each object a `_target_`, and yield the overrides with those that name them."""
    if not (model is None or callable(model)):
        raise ConfigError(
            f"model is a {type(model).__name__}. Pass a Keras model or a function that builds one, "
            "or choose a model in the overrides."
        )
    if isinstance(data, str | Path):
        raise ConfigError("data takes a function or arrays. For a file, see data=csv or data=npz.")
    with suppress(TypeError):  # None, or a callable that takes no weak reference.
        passed_models.add(model)
    passed, words = InlineObjects(), []
    for group, given in {"model": model, "data": data}.items():
        if given is None:
            continue
        if clash := [word for word in typed if key_of(word) in (group, f"{group}._target_")]:
            raise ConfigError(f"{clash[0]} and the argument {group} both choose it. Drop one.")
        is_function = callable(given) and not _is_built(given)
        target = (passed.add_function if is_function else passed.add_value)(group, given)
        words += [f"{group}=custom", f"{group}._target_={spell(target)}"]
    for name, hook in _name_hooks(hooks).items():
        words.append(f"hooks.{name}._target_={passed.add_value(f'hooks.{name}', hook)}")
    with passed.importable():
        yield [*words, *typed]


def _name_hooks(hooks: Hooks) -> Mapping[str, Any]:
    if isinstance(hooks, Mapping):
        return hooks
    named: dict[str, Any] = {}
    for hook in hooks if isinstance(hooks, Sequence) else [hooks]:
        name = getattr(hook, "__name__", type(hook).__name__).strip("<>")
        named[f"{name}_{len(named)}" if name in named else name] = hook
    return named


def _is_built(model: Any) -> bool:
    return "keras" in sys.modules and isinstance(model, sys.modules["keras"].Layer)


def _give_weights(model: Any, folder: Folder) -> None:
    """The run may have ended in an earlier call, or have trained a moving average."""
    from runner.artifacts.tensors import read_checkpoint_weights

    values = read_checkpoint_weights(InRun(folder))[1]
    if [value.shape for value in values] == [tuple(weight.shape) for weight in model.weights]:
        model.set_weights(values)
    else:
        warn("the run's weights do not fit the model that was passed. Get them with trialrun.load.")


def _pass_on_interruption(result: Result) -> None:
    """The signal was held back until all was saved. A loop over runs must still end at Ctrl-C."""
    if result.status is Status.INTERRUPTED and result.exit_code:
        signal.raise_signal(result.exit_code - 128)
