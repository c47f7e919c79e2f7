import numpy as np
import pytest

from runner.artifacts.loading import load
from runner.artifacts.predictions import join_batches, predictions_of
from runner.artifacts.references import InRun
from runner.store.folder import Folder
from tests.harness import TINY, slow_except

TASKS = {
    "ours": (),
    "keras": (
        "task.loss={_target_:keras.losses.sparse_categorical_crossentropy,from_logits:true}",
    ),
}


@pytest.mark.parametrize("task", slow_except(TASKS, "ours"))
def test_kept_predictions_score_as_the_run_did(project, task):
    run = project.train(*TINY, *TASKS[task])
    found = predictions_of(load(InRun(Folder(run.path))))
    assert found.scores()["loss"] == pytest.approx(run.result["best"]["value"], rel=1e-5)
    whole = join_batches(found.chunks())
    right = found.take(np.flatnonzero(whole["outputs"].argmax(1) == whole["targets"].ravel()))
    assert right.scores()["loss"] < found.scores()["loss"]
    assert found.has_same_examples(found.take(np.arange(len(found))))
    assert not found.has_same_examples(right)
