"""A workbook's sheets as tables."""

import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

import pandas as pd
from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from runner.errors import ConfigError, DataError, did_you_mean
from runner.serving.cells import as_text, fold_name
from runner.workloads.tables.headers import ROWS_TO_LOOK_AT, FileRow, count_names, find_layout
from runner.workloads.tables.table import ReadOptions, Table, from_frame

_ALL_SHEETS = "all"
# A formula's column, its row, and the number or error that was saved with it.
_FORMULA = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f\b[^<]*(?:</f>)?(?:<v>([^<]*))?'
)


class _Sheet(NamedTuple):
    source: CalamineSheet
    rows: pd.DataFrame
    """Those that hold anything, by their index in the sheet."""
    head: list[FileRow]
    is_visible: bool


def read_workbook(
    content: bytes, name: str, options: ReadOptions, expected: Sequence[str]
) -> Iterator[Table]:
    """The sheets that are asked for, or else the one that holds the `expected` columns."""
    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    sheets = {
        one.name: _load(book.get_sheet_by_name(one.name), one.visible, options)
        for one in book.sheets_metadata
        if one.typ == SheetTypeEnum.WorkSheet
    }
    titles = _choose(sheets, name, options, expected)
    for title in titles:
        sheet, own_name = sheets[title], f"{name}, sheet {title}" if len(titles) > 1 else name
        layout = find_layout(sheet.head, own_name, options, expected)
        rows, first = sheet.rows, layout.first_line - 1
        # A cell that is merged down several rows is stored in the first, and is meant for all.
        for (top, left), (bottom, _) in sheet.source.merged_cell_ranges or ():
            if bottom > top >= first and top in rows.index and left in rows.columns:
                below = (rows.index > top) & (rows.index <= bottom)
                rows[left] = rows[left].mask(below, rows[left][top])
        rows = rows.iloc[:, : len(layout.names)].set_axis(layout.names, axis=1)
        body = rows.loc[first:].dropna(how="all")
        if layout.header:  # Sheets that were pasted together each bring theirs.
            header = rows.loc[layout.header.line - 1].to_numpy()
            body = body[(body.to_numpy() != header).any(axis=1)]
        uncalculated = {
            layout.names[column]: body.index.get_loc(row)
            for row, column in reversed(_find_uncalculated(content, title))
            if column < len(layout.names) and row in body.index
        }
        notes = [f"sheet {title}", *layout.notes] if len(sheets) > 1 else layout.notes
        rest = {"notes": notes, "is_headless": not layout.header, "uncalculated": uncalculated}
        yield from_frame(body, own_name, options, body.index.to_numpy() + 1, **rest)


def _load(source: CalamineSheet, visible: SheetVisibleEnum, options: ReadOptions) -> _Sheet:
    rows = pd.DataFrame(source.to_python(skip_empty_area=False), dtype=object)
    rows = rows.mask(rows == "").dropna(how="all")
    head = [
        FileRow(index + 1, ["" if pd.isna(cell) else as_text(cell) for cell in cells])
        for index, *cells in rows[: ROWS_TO_LOOK_AT + (options.header or 0)].itertuples()
    ]
    head = [row for row in head if any(map(str.strip, row.cells))]
    return _Sheet(source, rows, head, visible == SheetVisibleEnum.Visible)


def _choose(
    sheets: dict[str, _Sheet], name: str, options: ReadOptions, expected: Sequence[str]
) -> list[str]:
    wanted = options.sheet
    if wanted is None and options.trained and options.trained.sheet in (*sheets, _ALL_SHEETS):
        wanted = options.trained.sheet
    by_name = {str(number): title for number, title in enumerate(sheets, 1)}
    by_name |= {title: title for title in sheets}
    if wanted in by_name:
        return [by_name[wanted]]
    if wanted not in (None, _ALL_SHEETS):
        raise ConfigError(f"{name} has no sheet {wanted}. {did_you_mean(wanted, sheets)}")
    headers = {
        title: max(sheet.head, key=lambda row: count_names(row, expected))
        for title, sheet in sheets.items()
        if sheet.head
    }
    if not headers:
        raise DataError(f"{name} is empty. It needs a header and rows.")
    fits = {t: (count_names(row, expected), sheets[t].is_visible) for t, row in headers.items()}
    sizes = {t: len(sheets[t].rows.loc[headers[t].line :]) for t in fits}
    best = max(fits, key=lambda title: (fits[title], sizes[title]))

    def is_rival(title: str) -> bool:
        """A cover, or a summary, has other columns and far fewer rows."""
        own, other = ({*map(fold_name, headers[one].cells)} for one in (title, best))
        return bool(fits[best][0] and sizes[title]) and (
            own == other or 2 * sizes[title] > sizes[best]
        )

    titles = [t for t in fits if t == best or (fits[t] == fits[best] and is_rival(t))]
    if len(titles) > 1 and wanted is None:
        setting = options.setting("sheet")
        raise DataError(
            f"{name} has several sheets that could be the table: {', '.join(titles)}. Choose one, "
            f"as with {setting}={titles[0]}, or read them as one with {setting}={_ALL_SHEETS}."
        )
    return titles


def _find_uncalculated(content: bytes, title: str) -> list[tuple[int, int]]:
    """The row and column of each formula that a program wrote, and no spreadsheet calculated.

    Calamine tells neither of formulas nor of where an .xlsx file keeps a sheet.
    """
    if not zipfile.is_zipfile(stream := io.BytesIO(content)):
        return []
    with zipfile.ZipFile(stream) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return []
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        sheet = next(one for one in book.iterfind(".//{*}sheet") if one.get("name") == title)
        link = next(value for key, value in sheet.items() if key.endswith("}id"))
        path = next(one.attrib["Target"] for one in links if one.get("Id") == link)
        formulas = _FORMULA.findall(archive.read(path[1:] if path[0] == "/" else f"xl/{path}"))
    # XlsxWriter saves each with a 0, and asks the spreadsheet to calculate them all.
    is_pending = book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    is_pending &= all(value == b"0" for *_, value in formulas)
    return [
        (int(row) - 1, sum((letter - 64) * 26**at for at, letter in enumerate(letters[::-1])) - 1)
        for letters, row, value in formulas
        if is_pending or not value
    ]
