"""Go for a served model: a game's last position in, and the next move out."""

import pandas as pd

from runner.serving.signature import Signature
from runner.workloads.go import sgf
from runner.workloads.go.sgf import Array
from runner.workloads.images.image_files import File

SUFFIXES = (".sgf",)

_COLUMNS = "ABCDEFGHJKLMNOPQRSTUVWXYZ"


def last_position(content: bytes, signature: Signature, file: File) -> Array:
    return sgf.final_position(content, signature.input_shape[0], file)


def next_moves(probs: Array, values: Array, signature: Signature) -> pd.DataFrame:
    moves = [_move_name(index, signature.input_shape[0]) for index in probs.argmax(-1)]
    return pd.DataFrame({"prediction": moves, "prob": probs.max(-1), "value": values})


def _move_name(index: int, size: int) -> str:
    row, column = divmod(index, size)
    return "pass" if row == size else f"{_COLUMNS[column]}{size - row}"
