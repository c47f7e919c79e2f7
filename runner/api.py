"""The functions and classes behind `import trialrun`."""

import shlex
import signal
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.artifacts.references import find_model
from runner.config.compose import Composer
from runner.config.config import single_run
from runner.config.overrides import spell
from runner.core.source import Split
from runner.core.status import Status
from runner.errors import ConfigError
from runner.run import launch as runs
from runner.store.folder import Folder
from runner.store.home import Home
from runner.store.result import Best, Result
from runner.sweep import driver as sweeps
from runner.sweep.results import trial_records
from runner.sweep.trial_table import read_trial_table
from runner.utils import user_code
from runner.utils.environment import default_home, prepare_environment
from runner.utils.files import explaining_the_disk

if TYPE_CHECKING:
    import keras
    import pandas

    from runner.artifacts.loading import Trained

Overrides = str | Sequence[str] | Mapping[str, Any]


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


@explaining_the_disk()
def run(overrides: Overrides = (), *, config_dir: str | Path | None = None) -> RunResult:
    """Train one run in this process, as `trialrun OVERRIDES` would.

    A bad setting raises a `TrialrunError`. A run that diverges or pauses returns with that status.
    """
    prepare_environment()
    words = _words(overrides)
    config = single_run(Composer(config_dir), words).without_batch_shards()
    folder, result = runs.start(config, words, print_id=False)
    _pass_on_interruption(result)
    return _run_result(folder, result)


@explaining_the_disk()
def sweep(overrides: Overrides = (), *, config_dir: str | Path | None = None) -> SweepResult:
    """Run a sweep in worker processes, as `trialrun -m OVERRIDES` would.

    A bad setting raises a `TrialrunError`. Trials that fail are in the result with their reasons.
    """
    import pandas

    prepare_environment()
    words = _words(overrides, sweeping=True)
    if "sweep.dry_run=true" in map(str.lower, words):
        raise ConfigError("A dry run has no result to return. Use trialrun -m on the command line.")
    folder = sweeps.start(Composer(config_dir), words, print_id=False)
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
    )


def _words(overrides: Overrides, *, sweeping: bool = False) -> list[str]:
    if not isinstance(overrides, Mapping):
        return shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    # In a sweep, text is read as if typed, since that is how a set of values is given.
    return [
        f"{key}={value if sweeping and isinstance(value, str) else spell(value)}"
        for key, value in overrides.items()
    ]


def _pass_on_interruption(result: Result) -> None:
    """The signal was held back until all was saved. A loop over runs must still end at Ctrl-C."""
    if result.status is Status.INTERRUPTED and result.exit_code:
        signal.raise_signal(result.exit_code - 128)


class Model:
    """A network with its preprocessing and its class names. `trialrun.load` makes one."""

    def __init__(self, trained: "Trained", *, trust: bool = False) -> None:
        self._trained, self._trust = trained, trust

    @property
    def classes(self) -> list[str]:
        return list(self._trained.signature.classes)

    @property
    def network(self) -> "keras.Model | None":
        """Without the preprocessing. A SavedModel or a LiteRT file has none."""
        return self._trained.model

    def predict(self, data: Any, *, keep: Sequence[str] = ()) -> "pandas.DataFrame":
        """Predict from a data frame, an array, or the path of a table, arrays or images."""
        import pandas

        from runner.serving.predicting import predict

        trained, kept = self._trained, [keep] if isinstance(keep, str) else keep
        with self._with_code():
            frames = list(predict(trained.network, trained.signature, data, kept, warnings.warn))
        whole = pandas.concat(frames, ignore_index=True)
        return whole.set_axis(data.index) if isinstance(data, pandas.DataFrame) else whole

    def evaluate(
        self, split: Split | None = None, *, data: str | Path | None = None
    ) -> dict[str, float]:
        """The loss and the metrics on a split, or on all of other labelled `data`.

        The split is by default the test split, or the validation split if there is none.
        """
        from runner.artifacts.scoring import Evaluator

        if split and data:
            raise ConfigError("data is scored whole. Leave out the split.")
        with self._with_code():
            other = Path(data) if data else None
            evaluator = Evaluator.of(self._trained, other=other, trust=self._trust)
            return evaluator.score(self._trained, split or evaluator.held_out)

    def _with_code(self) -> AbstractContextManager[None]:
        return user_code.importable(self._trained.folder.code if self._trained.folder else None)


def load(ref: str | Path, *, home: str | Path | None = None, trust: bool = False) -> Model:
    """The model of a run or a sweep, in an exported file, or at a URL. `trust` is `--trust`."""
    prepare_environment()
    root = Path(home).expanduser().absolute() if home else default_home()
    location = find_model(Home(root), str(ref), trust=trust)
    from runner.artifacts import loading

    return Model(loading.load(location), trust=trust)
