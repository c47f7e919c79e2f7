"""Go for a served model: a game's last position in, and the next move out."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from runner.serving.examples import ArrayEncoder, File, list_files, name_files
from runner.serving.inputs import Inputs, Warn
from runner.serving.outputs import Array, Decoder, probabilities
from runner.workloads.go import sgf

_COLUMNS = "ABCDEFGHJKLMNOPQRSTUVWXYZ"


class PositionEncoder(ArrayEncoder):
    serves_tensors = True

    def encode_files(self, files: Sequence[File], warn: Warn) -> Iterator[Inputs]:
        for file in list_files(files, lambda path: path.name.lower().endswith(".sgf"), warn):
            content = file.read_bytes() if isinstance(file, Path) else file
            position = sgf.final_position(content, self.signature.input_shape[0], file)
            yield Inputs(position[None].astype(self.signature.inputs["dtype"]), name_files([file]))


class MoveDecoder(Decoder):
    def decode(self, outputs: Array, sizes: Sequence[tuple[int, int]]) -> pd.DataFrame:
        probs = probabilities(outputs[:, :-1], self.signature.decoding)
        moves = [_move_name(index, self.signature.input_shape[0]) for index in probs.argmax(-1)]
        return pd.DataFrame({"prediction": moves, "prob": probs.max(-1), "value": outputs[:, -1]})


def _move_name(index: int, size: int) -> str:
    row, column = divmod(index, size)
    return "pass" if row == size else f"{_COLUMNS[column]}{size - row}"
