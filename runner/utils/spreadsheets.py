"""CSV whose text a spreadsheet will not run as a formula."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas

_FORMULA_START = re.compile(r"[\t\r]|\s*[=+\-@]")
# A number or plain words after the sign, such as -1e-05, -5%, -ve or @mary-ann. These call nothing.
_HARMLESS = re.compile(
    r" *[+\-@]+(?:[\w .,'%$€£¥]|(?<=\d[eE])[+-](?=\d)|(?<=[^\W\d])-(?=[^\W\d]))*+"
)


def escape_formula(cell: Any) -> Any:
    """The cell, with an apostrophe in front if it is a formula."""
    if isinstance(cell, str) and _FORMULA_START.match(cell) and not _HARMLESS.fullmatch(cell):
        return f"'{cell}"
    return cell


def to_csv(frame: "pandas.DataFrame", *, header: bool, verbatim: bool) -> str:
    if not verbatim:
        frame = frame.rename(columns=escape_formula)
        for index, dtype in enumerate(frame.dtypes):
            if dtype.kind in "OU":
                column = frame.iloc[:, index]
                if any(
                    isinstance(cell, str) and escape_formula(cell) != cell
                    for cell in column.unique()
                ):
                    frame.isetitem(index, np.array(list(map(escape_formula, column)), object))
    # The csv module quotes only the line ending that it writes, and a bare \r would start a row.
    pieces = frame.to_csv(index=False, header=header, lineterminator="\r\n").split('"')
    pieces[::2] = [outside_quotes.replace("\r\n", "\n") for outside_quotes in pieces[::2]]
    return '"'.join(pieces)
