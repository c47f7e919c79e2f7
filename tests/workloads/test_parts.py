"""The sources, tasks and models behind the presets."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from models.q_net import q_net
from runner.core.spec import Spec
from runner.core.task import Prediction
from runner.errors import ConfigError, DataError
from runner.workloads.q_learning.episodes import Player
from runner.workloads.q_learning.task import QLearning
from runner.workloads.segmentation.task import Segmentation
from tests.samples import source_of
from tests.workloads import write_data

UNSPLIT = {"val_fraction": 0, "test_fraction": 0}


def test_strips_go_on_from_batch_to_batch_and_into_the_next_epoch(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(25)))
    source = source_of("text", tmp_path, length=3, val_fraction=0)
    batches = source.stream(step=0, batch_size=2, seed=0).take(5)
    assert batches["inputs"][[0, 1, 4]].tolist() == [
        [[0, 1, 2], [12, 13, 14]],
        [[3, 4, 5], [15, 16, 17]],
        [[12, 13, 14], [0, 1, 2]],
    ]
    assert (batches["targets"] == batches["inputs"] + 1).all()


@pytest.mark.parametrize(
    ("files", "held_out"), [(4, [3] * 40), (20, [17] * 100 + [18] * 100 + [19] * 100)]
)
def test_whole_files_are_held_out_if_there_are_enough(tmp_path, files, held_out):
    for number in range(files):
        (tmp_path / f"{number:02}").write_bytes(bytes([number]) * 100)
    assert source_of("text", tmp_path, length=3).parts["val"].tolist() == held_out


def test_a_folder_of_held_out_files_inside_the_training_data_is_refused(tmp_path):
    write_data(tmp_path)
    with pytest.raises(ConfigError, match=r"corpus/00 is in both data\.path and data\.val_path"):
        source_of("text", tmp_path, val_path=f"{tmp_path}/corpus")


def test_iou_leaves_out_void_pixels_and_absent_classes():
    task = Segmentation(
        Spec(input_shape=(1, 5, 1), outputs=3, target="pixels", target_shape=(1, 5))
    )
    batch, outputs = (
        {"targets": np.array([[[0, 0, 1, 1, -1]]])},
        np.eye(3, dtype="f")[[[[0, 1, 1, 1, 2]]]],
    )
    scores = task.score([Prediction(batch, outputs, np.zeros(1))])
    assert scores == pytest.approx(
        {"mean_iou": 0.583333, "accuracy": 0.75, "iou/0": 0.5, "iou/1": 2 / 3}
    )
    loss = task.losses(batch, tf.zeros([1, 1, 5, 3]))["cross_entropy"]
    assert float(loss[0]) == pytest.approx(np.log(3) * 4 / 5)


def test_masks_of_each_kind_and_median_frequency(tmp_path):
    masks = {"a": [[0, 0], [0, 1]], "b": [[0, 0], [2, 9]]}
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for name, values in masks.items():
        Image.new("L", (2, 2)).save(tmp_path / f"images/{name}.jpg")
        mask = Image.fromarray(np.array(values, np.uint8))
        if name == "b":
            mask.putpalette(list(range(255, 225, -1)))
        mask.save(tmp_path / f"masks/{name}_mask.png")
    source = source_of("masks", tmp_path, void=9, **UNSPLIT)
    assert next(source.batches("train", 2))["targets"].tolist() == [
        [[0, 0], [0, 1]],
        [[0, 0], [2, -1]],
    ]
    task = Segmentation(source.spec, class_weights="median")
    losses = task.losses({"targets": np.arange(3).reshape(3, 1, 1)}, tf.zeros([3, 1, 1, 3]))
    assert losses["cross_entropy"].numpy() / np.log(3) == pytest.approx([0.4, 1, 1])


def test_unpaired_files_are_named(tmp_path):
    write_data(tmp_path)
    (tmp_path / "cells/masks/03.png").rename(tmp_path / "cells/masks/stray.png")
    with pytest.raises(DataError, match=r"(?s)03.png has no mask.*stray.png has no image"):
        source_of("masks", tmp_path / "cells")
    source = source_of("masks", tmp_path / "cells", skip_bad=True)
    assert set(np.unique(next(source.batches("train", 20))["targets"])) == {0, 1}


def test_captchas_are_labelled_by_their_names(tmp_path):
    for name in ("ab_1.png", "ba.png", "bc_x.jpg"):
        Image.new("RGB", (30, 10)).save(tmp_path / name)
    source = source_of("captcha", tmp_path, **UNSPLIT)
    assert source.spec.classes == ("a", "b", "c")
    assert next(source.batches("train", 3))["targets"].tolist() == [[0, 1], [1, 0], [1, 2]]
    Image.new("RGB", (30, 10)).save(tmp_path / "abc.png")
    with pytest.raises(DataError, match=r"abc\.png"):
        source_of("captcha", tmp_path, **UNSPLIT)


def test_drawn_captchas_are_the_same_after_the_cache_is_lost(tmp_path, monkeypatch):
    digests = []
    for cache in "ab":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        digests.append(source_of("captcha", None, count=20).digest)
        assert any((tmp_path / cache).iterdir())
    assert digests[0] == digests[1]


def test_q_loss_is_on_the_taken_action_and_only_termination_ends_the_future():
    task = QLearning(Spec(input_shape=(1,), outputs=2, target="actions"), discount=0.5, loss="mse")
    task.score_with(lambda inputs: np.array([[4, 2], [4, 2]], np.float32))
    batch = {
        "next_inputs": tf.zeros([2, 1]),
        "targets": [1, 1],
        "rewards": tf.ones(2),
        "terminated": [True, False],
    }
    assert task.losses(batch, tf.constant([[99.0, 0], [99, 0]]))["td_loss"].numpy().tolist() == [
        1,
        9,
    ]


def test_q_net_sees_every_pixel_whatever_its_strides():
    spec = Spec(input_shape=(12, 9, 1), outputs=3, target="actions")
    model, inputs = (
        q_net(spec, convolutions=[(16, 3, 1), (16, 3, 2)], widths=[]),
        tf.ones([1, 12, 9, 1]),
    )
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = model(inputs)
    assert np.all(tape.gradient(outputs, inputs))


def test_a_time_limit_ends_an_episode_without_terminating_it():
    player = Player("CartPole-v1", {"max_episode_steps": 2}, None, 1, 99)
    first, last = player.step(0), player.step(0)
    assert (first["ended"], last["ended"], last["terminated"]) == (False, True, False)
    assert last["next_inputs"][1] < last["inputs"][1] < -0.1  # Still speeding up, so not a reset.
