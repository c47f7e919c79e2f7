"""A trained model, for use from Python."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner import user_code
from runner.environment import default_home, prepare_environment
from runner.errors import ConfigError
from runner.record.home import Home
from runner.references import find_model
from runner.source import Split

if TYPE_CHECKING:
    import keras
    import pandas

    from runner.trained.loading import Trained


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
        """From a data frame, an array, or the path of a table, arrays, an image or a folder."""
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
        from runner.trained.scoring import Examiner

        if split and data:
            raise ConfigError("data is scored whole. Leave out the split.")
        with self._with_code():
            other = Path(data) if data else None
            examiner = Examiner.of(self._trained, other=other, trust=self._trust)
            return examiner.score(self._trained, split or examiner.held_out)

    def _with_code(self) -> AbstractContextManager[None]:
        return user_code.importable(self._trained.folder.code if self._trained.folder else None)


def load(ref: str | Path, *, home: str | Path | None = None, trust: bool = False) -> Model:
    """The model of a run or a sweep, in an exported file, or at a URL. `trust` is `--trust`."""
    prepare_environment()
    root = Path(home).expanduser().absolute() if home else default_home()
    location = find_model(Home(root), str(ref), trust=trust)
    from runner.trained import loading

    return Model(loading.load(location), trust=trust)
