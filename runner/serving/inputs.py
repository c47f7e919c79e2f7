"""Raw input of any kind as batches for a network, by its signature's encoding."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..errors import ConfigError
from . import examples
from .examples import Inputs
from .signature import Signature
from .table_inputs import Warn, encoded_pieces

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
    if signature.encoding["kind"] == "table":
        for encoded, kept in encoded_pieces(raw, signature.encoding, keep, warn, stated):
            rows = min(_MOST_ROWS_IN_A_BATCH, 1 + _MOST_VALUES_IN_A_BATCH // encoded.width)
            for start in range(0, len(encoded), rows):
                yield Inputs(encoded[start : start + rows], kept[start : start + rows])
    elif keep:
        raise ConfigError("--keep names columns of a table, and this model does not read tables.")
    elif stated:
        raise ConfigError(f"{min(stated)} describes a table, and this model does not read tables.")
    else:
        yield from examples.batches(raw, signature, warn)
