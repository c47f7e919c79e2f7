"""What `trialrun.load` returns. Importing this does not import TensorFlow."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.core.source import Split
from runner.errors import ConfigError
from runner.usercode import user_code
from runner.usercode.caller import leaving_no_trace

if TYPE_CHECKING:
    import keras
    import pandas

    from runner.artifacts.loading import Trained


class Model:
    """A network with its preprocessing and its class names. `trialrun.load` makes one."""

    def __init__(self, trained: "Trained", *, trust: bool = False) -> None:
        self._trained, self._trust = trained, trust

    @property
    def classes(self) -> list[str]:
        signature = self._trained.signature
        return [] if "sigmoid" in signature.decoding else list(signature.classes)

    @property
    @leaving_no_trace()
    def network(self) -> "keras.Model":
        """The Keras model, of your own class, without the preprocessing."""
        return self._trained.own_model_or_parts

    @leaving_no_trace()
    def predict(
        self, data: Any, *, keep: Sequence[str] = (), raw_pixels: bool = False
    ) -> "pandas.DataFrame":
        """Predict from a data frame, arrays by name or in order, a list of texts, or a path.

        `raw_pixels` is `--raw-pixels`: it lets a model that was trained on arrays take image files.
        """
        import pandas

        from runner.serving.examples import with_raw_pixels
        from runner.serving.predicting import encoder_of, predict

        trained, kept = self._trained, [keep] if isinstance(keep, str) else keep
        signature = with_raw_pixels(trained.signature) if raw_pixels else trained.signature
        with self._with_code():
            frames = list(predict(trained.network, signature, data, kept, warnings.warn))
        whole = pandas.concat(frames, ignore_index=True)
        has_index = isinstance(data, pandas.DataFrame | pandas.Series) and len(data) == len(whole)
        if has_index and encoder_of(signature).keeps_rows:
            return whole.set_axis(data.index)
        return whole

    @leaving_no_trace()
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
