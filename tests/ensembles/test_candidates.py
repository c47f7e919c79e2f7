"""Which of a sweep's trials an ensemble may choose from."""

from runner.core.status import Status, Stop
from runner.ensembles.launch import find_candidates
from runner.store.folder import MODEL
from tests.sweep.test_pruning import flat, grid


def test_trials_that_lack_their_weights_are_not_left_out_in_silence(tmp_path, capsys):
    table = grid(tmp_path, [flat(0.1, 1), flat(0.2, 1), flat(0.3, 1)], "")
    winner, second, third = (trial.folder for trial in table.trials)
    sweep = winner.sweep
    sweep.end(Stop("all trials have ended", Status.FINISHED))
    for trial in (winner, third):
        (trial.path / MODEL).touch()
    assert find_candidates(sweep, 30) == [[winner], [third]]
    assert "1 of the 3 trials" in capsys.readouterr().err

    (second.path / MODEL).touch()
    assert find_candidates(sweep, 30) == [[winner], [second], [third]]
    assert not capsys.readouterr().err
