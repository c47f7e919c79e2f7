"""Raw input of any kind as batches for a network, by its signature's encoding."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from runner.core.batch import Nested
from runner.errors import ConfigError
from runner.serving import examples
from runner.serving.examples import Inputs
from runner.serving.signature import Signature
from runner.workloads.tables.files import rereadable
from runner.workloads.tables.inputs import Warn, encoded_pieces

_MOST_ROWS_IN_A_BATCH = 8192
_MOST_VALUES_IN_A_BATCH = 1 << 22


def batches(
    raw: Any,
    signature: Signature,
    keep: Sequence[str],
    warn: Warn,
    stated: Mapping[str, Any],
) -> Iterator[Inputs]:
    """`raw` is a path, a data frame, an array, or a list of paths or of files' contents.

    `stated` is what the user says of a table's format.
    """
    views = signature.views or [signature]
    # Each view finds much the same to warn of.
    warns: list[Warn] = [warn, *(lambda _: None for _ in views[1:])]

    def together(values: Sequence[Nested]) -> Nested:
        return tuple(values) if len(views) > 1 else values[0]

    if signature.encoding["kind"] == "table":
        is_read_again = len(views) > 1 and isinstance(raw, str | Path)
        with rereadable(Path(raw).expanduser()) if is_read_again else nullcontext(raw) as table:
            readers = (
                encoded_pieces(table, view.encoding, keep, own, stated)
                for view, own in zip(views, warns, strict=True)
            )
            for pieces in zip(*readers, strict=True):
                kept, width = pieces[0][1], sum(encoded.width for encoded, _ in pieces)
                width = max(width, len(signature.classes))  # Each gets a column of the answer.
                size = min(_MOST_ROWS_IN_A_BATCH, 1 + _MOST_VALUES_IN_A_BATCH // width)
                for rows in (slice(start, start + size) for start in range(0, len(kept), size)):
                    yield Inputs(together([encoded[rows] for encoded, _ in pieces]), kept[rows])
    elif keep:
        raise ConfigError("--keep names columns of a table, and this model does not read tables.")
    elif stated:
        raise ConfigError(f"{min(stated)} describes a table, and this model does not read tables.")
    else:
        for parts in zip(*map(partial(examples.batches, raw), views, warns), strict=True):
            yield parts[0]._replace(values=together([part.values for part in parts]))
