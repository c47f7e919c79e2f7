"""What each task's plots show, for predictions made by hand."""

import numpy as np
import pytest

from runner.core.spec import Spec
from runner.core.task import Prediction
from runner.workloads.captcha.task import Characters
from runner.workloads.go.examples import spec_for
from runner.workloads.go.task import PolicyAndValue
from runner.workloads.segmentation.task import Segmentation


def test_the_go_board_shows_the_policy_the_stones_and_the_move_played():
    planes, outputs = np.zeros((1, 9, 9, 17), np.float32), np.zeros((1, 83), np.float32)
    planes[0, 2, 5, 0] = planes[0, 7, 1, 1] = 1  # White is to move, so plane 0 is white's.
    outputs[0, 3 * 9 + 4], outputs[0, -1] = np.log(81), -0.25
    batch = {"inputs": planes, "targets": np.eye(82)[[6 * 9 + 8]]}
    figures = PolicyAndValue(spec_for(9)).pictures([Prediction(batch, outputs, np.zeros(1))])
    board = figures["policy"].axes[0]
    assert board.get_title() == "white to move, value -0.25"
    assert board.images[0].get_array()[3, 4] == pytest.approx(0.5)
    white, black, played = board.collections
    assert (white.get_facecolor().tolist(), black.get_facecolor().tolist()) == (
        [[1, 1, 1, 1]],
        [[0, 0, 0, 1]],
    )
    assert [marks.get_offsets().tolist() for marks in (white, black, played)] == [
        [[5, 2]],
        [[1, 7]],
        [[8, 6]],
    ]


def test_readings_come_worst_first_with_mistakes_in_red():
    spec = Spec(
        input_shape=(2, 4, 1),
        outputs=3,
        target="characters",
        target_shape=(2,),
        classes=("a", "b", "c"),
    )
    batch = {"inputs": np.arange(16.0).reshape(2, 2, 4, 1), "targets": np.array([[0, 1], [2, 2]])}
    prediction = Prediction(batch, np.eye(3)[[[0, 1], [2, 0]]], np.array([0.1, 2]))
    worst, best = Characters(spec).pictures([prediction])["readings"].axes[:2]
    assert (worst.get_title(), worst.title.get_color()) == ("ca, not cc", "red")
    assert (best.get_title(), best.title.get_color()) == ("ab", "black")
    assert np.array_equal(worst.images[0].get_array(), batch["inputs"][1, ..., 0])


def test_overlays_tint_the_true_and_the_predicted_pixels():
    spec = Spec(input_shape=(1, 4, 1), outputs=2, target="pixels", target_shape=(1, 4))
    batch = {"inputs": np.arange(4.0).reshape(1, 1, 4, 1), "targets": np.array([[[0, 1, 1, -1]]])}
    prediction = Prediction(batch, np.eye(2)[[[[0, 0, 1, 1]]]], np.zeros(1))
    figure = Segmentation(spec).pictures([prediction])["overlays"]
    tinted = {
        axes.get_ylabel(): np.flatnonzero(np.ptp(axes.images[0].get_array().data, axis=-1)).tolist()
        for axes in figure.axes
    }
    assert tinted == {"image": [], "true": [1, 2], "predicted": [2, 3]}
