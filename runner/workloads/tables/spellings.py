"""How people write missing values, booleans, numbers and dates.

The patterns are for RE2, which Arrow and TensorFlow both use.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

DecimalMark = Literal[".", ","]
Rewrites = list[tuple[str, str]]

DECIMAL_MARKS: dict[str | None, DecimalMark] = {"point": ".", "comma": ","}
"""By the names that a user types."""
MISSING = frozenset({"", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat", "?", "-", "—", "."})
PANDAS_MISSING = frozenset(
    {"NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NaN", "nan", "-NaN", "-nan"}
    | {"NULL", "null", "None", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)
"""What `pandas.read_csv` turns into NaN by default."""
MISSING_NUMBERS = (
    MISSING
    | {word.lower() for word in PANDAS_MISSING}
    | {"n.a.", "n.d.", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
DIGITS_OF_A_FLOAT = 15
NO_NUMBER = r"^[*#.?_:/\p{Pd}]+$"
"""Such as *** or --, which stand in for a number or a date."""
ROUNDED_CODE = r"^-?\d\.\d{4,}[eE]\+[1-3]\d$"
"""What a spreadsheet, or a float, leaves of a long code."""
GARBLED = r"[\x{80}-\x{17f}\x{fffd}]{3}|Ã[^A-Z\s]|â€|\x{fffd}"
"""What becomes of another script, or of UTF-8, if it is read as Windows-1252."""
SERIAL_DATE = r"^[2-5]\d{4}(?:[.,]\d+)?$"
"""A spreadsheet's count of days, for 1954 to 2064."""

BOOLEAN_PAIRS = [
    *(("false", "true"), ("no", "yes"), ("f", "t"), ("n", "y"), ("off", "on")),
    *(("0", "1"), ("0.0", "1.0"), ("falsch", "wahr"), ("nein", "ja"), ("faux", "vrai")),
    *(("non", "oui"), ("falso", "verdadero"), ("no", "sí"), ("no", "si"), ("não", "sim")),
]
BOOLEANS = {word: truth for pair in BOOLEAN_PAIRS for truth, word in enumerate(pair)}

YEAR_LAST = r"^(\d\d?)[./-](\d\d?)[./-]\d\d(\d\d)?( |$)"
UTC_OFFSET = r":\d\d(?:\.\d+)? ?(?:Z|UTC|(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)$"
_YEAR = r"(?:1[6-9]|2[01])\d\d"
PERIOD = rf"(?i:^(?:{_YEAR}[ -]?(?:q[1-4]|w\d\d)|q[1-4][ -]?{_YEAR})$)"
"""A quarter or an ISO week. It is a category, unless it is declared a date."""
_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CURRENCY_CODES = (
    "AED|ARS|AUD|BDT|BGN|BHD|BRL|BTC|CAD|CHF|CLP|CNY|COP|CZK|DKK|DZD|EGP|ETB|EUR|GBP|GEL|GHS|HKD|"
    "HRK|HUF|IDR|ILS|INR|IQD|IRR|ISK|JOD|JPY|KES|KRW|KWD|KZT|LKR|MAD|MXN|MYR|NGN|NOK|NPR|NZD|OMR|"
    "PEN|PHP|PKR|PLN|QAR|RMB|RON|RSD|RUB|SAR|SEK|SGD|THB|TND|TRY|TWD|TZS|UAH|UGX|USD|UYU|VND|XAF|"
    "XOF|ZAR"
)
_CURRENCY_WORDS = r"(?:[Kk]r|Rs|Rp|RM|Fr|zł|Kč|Ft|lei|TL|руб|грн|лв|円|元|원)\.?"  # noqa: RUF001
_PLAIN_NUMBER = re.compile(r"[+-]?[\d.]+")

NUMBER_KEY: Rewrites = [
    (r"^\+([\d.]+)$", r"\1"),
    (r"^(-?)0+(\d+(?:\.\d*)?)$", r"\1\2"),
    (r"^(-?\d+\.\d*?)0*$", r"\1"),
    (r"^(-?\d+)\.$", r"\1"),
]
"""Makes 008.450 and 8.45 equal, since spreadsheets and pandas drop such zeros."""


def number(decimal: DecimalMark) -> str:
    grouping = "[, ']" if decimal == "." else "[. ']"
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{grouping}\d{{3}})+"
    if decimal == ".":
        whole += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # Lakhs and crores.
    return rf"^[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?$"


def decorations() -> Rewrites:
    """What leaves a bare number. Accountants write -5 as (5), and their programs as 5-."""
    symbol = rf"[A-Z]{{0,3}}\p{{Sc}}|{_CURRENCY_WORDS}"
    return [
        ("\N{MINUS SIGN}", "-"),
        (r"^\((.*)\)$|^(.*)-$", r"-\1\2"),
        ("\N{RIGHT SINGLE QUOTATION MARK}", "'"),
        # A code needs its space, or the course CAD101 would be an amount.
        (rf"^([+-]?)(?:(?:{symbol}) ?|(?:{_CURRENCY_CODES}) )", r"\1"),
        (rf" ?(?:{symbol}|{_CURRENCY_CODES}|%)$", ""),
    ]


def date() -> str:
    """What a date begins with."""
    forms = [r"(?:\d\d?[ .-]+[a-z]{3,9}|[a-z]{3,9}\.? \d\d?)[ .,-]+\d\d"]
    for mark in (r"\.", "/", "-"):
        forms.append(rf"\d{{4}}{mark}\d\d?{mark}\d\d?(?:\D|$)")
        forms.append(rf"\d\d?{mark}\d\d?{mark}\d\d(?:\d\d)?(?: |$)")
    forms.append(rf"{_YEAR}\d{{4}}$")  # A number, unless it is declared a date.
    forms.append(rf"(?:{_YEAR}[/m-]\d\d|\d\d?[/-]{_YEAR}|{_MONTH_NAME}[ -]{_YEAR})$")
    forms.append(PERIOD)
    return f"(?i)^(?:{'|'.join(forms)})"


def date_rewrites(day_first: bool) -> Rewrites:
    """Towards ISO 8601, which is read a hundred times as fast as anything else."""
    month, day = (r"\2", r"\1") if day_first else (r"\1", r"\2")
    return [
        (r"^(\d\d?)[./-](\d\d?)[./-](\d{4})\b", rf"\3-{month}-{day}"),
        (r"^(\d\d?)[./-](\d\d?)[./-](\d\d)\b", rf"{month}/{day}/\3"),
        (r"^(\d{4})[/Mm-](\d\d)$|^(\d\d?)[/-](\d{4})$", r"\1\4-\2\3-01"),
        *(
            (rf"(?i)^(?:(\d{{4}})[ -]?q{quarter}|q{quarter}[ -]?(\d{{4}}))$", rf"\1\2-{start}-01")
            for quarter, start in enumerate(("01", "04", "07", "10"), 1)
        ),
        (r"(?i)^(\d{4})[ -]?w(\d\d)$", r"\1-W\2"),
    ]


def spelling_key(category: str, *, as_written: bool = False) -> str:
    """Equal for what are probably spellings of one category."""
    if as_written:
        key = category.lower() if category.lower() in ("true", "false") else category
    else:
        key = category.lower().rstrip(".")
    if _PLAIN_NUMBER.fullmatch(key):
        for pattern, replacement in NUMBER_KEY:
            key = re.sub(pattern, replacement, key, flags=re.ASCII)
    return key


def words_in(name: str) -> list[str]:
    """Those of a column's name, in lower case."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def numbers_in(texts: Iterable[str]) -> list[float]:
    found = []
    for text in texts:
        with suppress(ValueError):
            found.append(float(text))
    return found
