"""Every preset and learner made tiny, with data of its own."""

import random

import numpy as np
from PIL import Image
from sgfmill.boards import Board

from tests.samples import reviews

STEPS = 24
SHORT = (f"train.steps={STEPS}", "train.batch_size=4", "train.eval_every=12", "train.log_every=6")
_GO = ("data.path=games", "data.size=9", "data.shuffle_buffer=50", "data.val_fraction=0.2")
_GO_NET = ("model.width=4", "model.blocks=1", "model.value_width=4")
_BYTES = ("data.path=corpus", "data.length=4", "model.width=8")
_GAME = ("data.warmup=20", "data.act_every=4", "data.act_steps=7", "data.epsilon_steps=30")
_Q = (*_GAME, "data.capacity=50", "data.val_episodes=2", "data.test_episodes=2")

WORKLOADS = {
    name: (f"experiment={preset}", *SHORT, *words)
    for name, preset, *words in [
        ("go9", "go9", *_GO, *_GO_NET),
        ("go19", "go19", *_GO, *_GO_NET, "data.keep=0.5"),
        ("text", "text", *_BYTES, "task.sample_length=20", "task.beside_truth=true"),
        ("fuzz_corpus", "fuzz_corpus", *_BYTES, "model.layers=2", "task.sample_length=0"),
        (
            *("captcha", "captcha", "data.count=80", "data.size=[12,30]", "decay.epochs=1"),
            *("model.filters=[4]", "model.kernel_sizes=[3]", "model.widths=[8]"),
        ),
        (
            *("unet", "segmentation", "data.path=cells", "data.size=[15,18]"),
            *(
                "model.filters=[2,4]",
                "model.convolutions=1",
                "task.class_weights=median",
                "optimizer.lr=0.05",
            ),
        ),
        (
            *("segnet", "segmentation", "data.path=cells", "data.size=[15,18]"),
            *("model=segnet", "model.filters=[4]"),
        ),
        ("table", "table", "data.path=reviews.csv", "data.target=stars", "model.width=8"),
        (
            *("forecast", "forecast", "data.path=series.csv", "data.time=t", "data.target=y"),
            *("data.horizon=3", "model.widths=[4]"),
        ),
        ("cartpole", "cartpole", *_Q, "task.target_every=5", "model.widths=[8]"),
        ("catch", "catch", *_Q, "task.target_every=5", "model.convolutions=[[2,3,2]]"),
    ]
}
SMALL_CONVNET = ("model=convnet", "model.filters=[4,8]", "model.widths=[16]")
LEARNERS = {
    name: (f"learner={name}", *SHORT, *SMALL_CONVNET, *words)
    for name, words in {
        "prune": ["learner.end=0.75"],
        "channel_prune": ["learner.by=loss", "model.batch_norm=true"],
        "quantize": ["learner.bits=4", "learner.activation_bits=6", "learner.per=bucket"],
        "cluster": ["learner.bits=3", "learner.every=5"],
    }.items()
}


def random_game(seed, moves=12):
    draws, board, nodes = random.Random(seed), Board(9), []
    for colour in "bw" * (moves // 2):
        point = draws.choice([(r, c) for r in range(9) for c in range(9) if not board.get(r, c)])
        board.play(*point, colour)
        nodes.append(f";{colour.upper()}[{chr(97 + point[1])}{chr(105 - point[0])}]")
    return f"(;GM[1]SZ[9]RE[{'BW'[seed % 2]}+R]{''.join(nodes)})"


def write_data(folder):
    """What the workloads' `data.path` name, relative to this folder."""
    draws = np.random.default_rng(0)
    for each in ("games", "corpus", "cells/images", "cells/masks"):
        (folder / each).mkdir(parents=True, exist_ok=True)
    reviews().to_csv(folder / "reviews.csv", index=False)
    steps = (f"{t},{t % 7 + t / 10},{t % 3}\n" for t in range(80))
    (folder / "series.csv").write_text("t,y,x\n" + "".join(steps))
    for number in range(14):
        (folder / f"games/{number:02}.sgf").write_text(random_game(number))
        (folder / f"corpus/{number:02}").write_bytes(b'{"n": %d}\xff' % 7**number)
        mask = np.zeros((20 + number, 24), np.uint8)
        mask[number : number + 8, 4:12] = 255
        image = (mask // 2 + draws.integers(60, size=mask.shape)).astype(np.uint8)
        Image.fromarray(image).save(folder / f"cells/images/{number:02}.png")
        Image.fromarray(mask).save(folder / f"cells/masks/{number:02}.png")
