"""The options that state a table's format."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

FORMAT_OPTIONS = ("encoding", "decimal", "day_first", "header", "names", "sheet")


def add_arguments(parser: ArgumentParser) -> None:
    table = parser.add_argument_group("the format of a table, where it is not to be guessed")
    table.add_argument("--encoding", help="such as cp1251")
    table.add_argument("--decimal", choices=("point", "comma"), help="the decimal mark")
    order = table.add_mutually_exclusive_group()
    for flag, is_day_first, meaning in (("day", True, "1 February"), ("month", False, "2 January")):
        order.add_argument(
            f"--{flag}-first",
            dest="day_first",
            action="store_const",
            const=is_day_first,
            help=f"01/02 is {meaning}",
        )
    table.add_argument("--header", type=_header, metavar="LINE", help="the header's line, or false")
    table.add_argument("--names", type=_names, metavar="A,B,C", help="names for the columns")
    table.add_argument("--sheet", help="the sheet of a workbook")


def read_arguments(arguments: Namespace) -> dict[str, Any]:
    """Those of the options that were given."""
    values = {key: getattr(arguments, key) for key in FORMAT_OPTIONS}
    return {key: value for key, value in values.items() if value is not None}


def _header(text: str) -> int:
    if text.lower() == "false":
        return False
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError("give a line's number, counted from 1, or false")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
