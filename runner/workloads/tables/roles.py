"""Finding the column that says whose row it is, or when it is from, if no setting names one."""

import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow.compute as pc

from runner.core.source import Array
from runner.datasets.related import (
    Inputs,
    find_equal_rows,
    is_sorted,
    likeness,
    outcomes_of,
    to_ranks,
)
from runner.datasets.splits import refuse_to_guess
from runner.datasets.targets import Targets
from runner.utils.randomness import generator
from runner.workloads.tables.cells import Categorical
from runner.workloads.tables.parsed import ParsedTable
from runner.workloads.tables.schema import Values

# These match a name's words, in lower case and with spaces between them.
_ID = r"(id|uid|uuid|guid|pid|mrn|key|no|nr|num|number|ref)"
_PEOPLE = (
    "(patient|subject|subj|participant|person|individual|customer|cust|client|user|member|student"
    "|employee|speaker|author|writer|player|driver|donor|borrower|respondent|household|animal)"
)
_NAMES_AN_ID = re.compile(rf"(.* )?{_ID}|(\w{{3,}})(?<!pa)(?<!val)id|session|visit|sample|case")
_NAMES_A_PERSON = re.compile(rf"{_PEOPLE}|(.* )?{_PEOPLE} ?({_ID}|code|name)|mrn")
_NAMES_A_KIND = re.compile(
    r"\b(city|town|country|county|state|province|region|district|area|neighbou?rhood|location|zip"
    r"|post(al|code)?|type|kind|category|class|genre|brand|make|model|product|item|sku|campaign"
    r"|store|shop|department|species|plz|cep|pincode|borough|suburb|street|route|barcode|ean|upc"
    r"|gtin|isbn)(id|code)?\b"
)
_NAMES_A_TIME = re.compile(
    r"(.* )?(date|datetime|timestamp|at)|created|(unix )?epoch|elapsed( \w+)?|(unix |epoch )?"
    r"(time|t|ts|second|minute|hour|day|week|month|year|period|step|frame)( index| step)?"
)
_NAMES_A_BIRTHDAY = re.compile(r"birth|\b(dob|born)\b")
_LAST_NUMBER = r"[-_./# ]\pL{0,5}\d{1,3}(\.\w+)?$"
_FEWEST_PEOPLE, _FEWEST_IN_DOUBT, _FEWEST_GROUPS, _MANY_GROUPS = 5, 8, 20, 100
_LEAST_LONG_CODE = 10_000
_LEAST_STAMP = 19_000_000  # Both 20240131 and a Unix time are larger.
_ROWS_TO_JUDGE, _LATEST_ROWS, _MOST_COLUMNS = 5000, 20_000, 30


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)).lower()


def to_keys(values: Values) -> Array:
    """Floats that are equal and ordered as the values are, with NaN where one is missing."""
    if isinstance(values, Categorical):
        return np.where(values.codes < 0, np.nan, values.codes)
    return np.asarray(values, float)


def to_stems(values: Values) -> Array:
    """As `to_keys`, for names without their last number."""
    assert isinstance(values, Categorical)
    stems = pc.replace_substring_regex(values.names, _LAST_NUMBER, "").dictionary_encode()
    return np.where(values.codes < 0, np.nan, stems.indices.to_numpy()[values.codes])


def to_inputs(table: ParsedTable, columns: Mapping[str, Values]) -> Inputs:
    """Without the columns that only number or date the rows, in which even copies differ."""
    numbers, codes, dates, has_text = [], [], [], False
    for name, values in columns.items():
        if isinstance(values, Categorical):
            is_text = len(values.names) > _FEWEST_GROUPS and _share_matching(values, r" .* ") > 0.5
            has_text |= is_text
            if is_text or len(values.names) < len(values.codes):
                codes.append(values.codes)
        elif table.schema[name].kind == "date":
            dates.append(values)
        elif not _numbers_the_rows(values):
            numbers.append(values)
    if dates and (others := [*numbers, *codes]):
        firsts = find_equal_rows(others)
        if np.mean(firsts == np.arange(len(firsts))) > 0.9:  # So few are equal by chance.
            numbers += dates
    return Inputs(numbers, codes, are_detailed=has_text)


def _share_matching(values: Values, pattern: str) -> float:
    if not isinstance(values, Categorical):
        return 0.0
    return float(pc.mean(pc.match_substring_regex(values.names[:200], pattern)).as_py() or 0)


def _are_whole(values: Array) -> bool:
    return not (values[:100] % 1).any()


def _numbers_the_rows(values: Array) -> bool:
    # The first rows settle it for most columns, and are quick to sort.
    return _are_whole(values) and all(np.diff(np.sort(x)).all() for x in (values[:1000], values))


def _neighbours(keys: Array) -> tuple[Array, Array, Array]:
    """Pairs of rows that are next to each other by key, and whether their keys are equal."""
    order = np.argsort(keys, kind="stable")
    return order[:-1], order[1:], keys[order[:-1]] == keys[order[1:]]


@dataclass(frozen=True)
class Group:
    column: str
    is_numbered: bool = False
    """Whether its values end in the number of a take, as `S012_3` does."""

    def codes(self, columns: Mapping[str, Values]) -> Array:
        """A row without a value is a group of its own."""
        keys = (to_stems if self.is_numbered else to_keys)(columns[self.column])
        return find_equal_rows([keys, np.isnan(keys) * np.arange(len(keys))])

    def __str__(self) -> str:
        return f"the same {self.column}" + " but for its last number" * self.is_numbered


@dataclass(frozen=True)
class Time:
    column: str

    def values(self, columns: Mapping[str, Values]) -> Array:
        """A row without a time counts as the earliest."""
        return np.asarray(np.nan_to_num(to_keys(columns[self.column]), nan=-np.inf))


@dataclass(frozen=True)
class RoleFinder:
    table: ParsedTable
    columns: Mapping[str, Values]
    """Those with no role, for the examples that are to be split."""
    dropped: Collection[str]
    targets: Targets

    def find(self) -> Group | Time | None:
        """Stops if the file can be read in two ways."""
        groups = {name: alike for name in self.columns if (alike := self._as_group(name)) >= 0}
        # The largest groups, since a patient's visits are groups too.
        group = min(groups, key=lambda name: (not groups[name], self._count(name)), default=None)
        times = {name: self._as_time(name, group) for name in self.columns if self._is_time(name)}
        time = max(filter(times.get, times), key=times.__getitem__, default=None)
        if group and time and groups[group]:
            refuse_to_guess(
                f"Rows with the same {group} have similar targets, and so do rows near in {time}.",
                {
                    _setting("group", group): f"to predict for a new {group}",
                    _setting("time", time): "to predict later rows",
                },
            )
        return Time(time) if time else Group(group) if group else self._find_numbered_takes()

    def _find_numbered_takes(self) -> Group | None:
        """An id such as `S012_3`, whose rows are alike if only the last number differs."""
        for name, values in self.columns.items():
            is_id = isinstance(values, Categorical) and self._is_row_id(name)
            if is_id and _share_matching(values, _LAST_NUMBER) > 0.9 and not self._is_time(name):
                first, second, is_same = _neighbours(keys := to_stems(values)[self._sample])
                alike = likeness(self._outcomes[first[is_same]], self._outcomes[second[is_same]])
                fewest = max(_FEWEST_IN_DOUBT, 2 * len(self.targets.names))
                if alike > 0.3 and len(np.unique(keys)) >= fewest:
                    return Group(name, is_numbered=True)
        return None

    @cached_property
    def _row_count(self) -> int:
        return len(to_keys(next(iter(self.columns.values()))))

    def _is_row_id(self, name: str) -> bool:
        values = self.columns[name]
        if isinstance(values, Categorical):
            return len(values.names) >= self._row_count
        return self.table.schema[name].kind != "date" and _numbers_the_rows(values)

    @cached_property
    def _sample(self) -> Array:
        """Rows in random order, without copies, and so many that some pairs share a small group."""
        size = max(_ROWS_TO_JUDGE, 20 * int(np.sqrt(self._row_count)))
        rows = generator(0, "roles").permutation(self._row_count)[:size]
        keys = {name: to_keys(one.take(rows)) for name, one in self.columns.items()}
        shared = [one for name, one in keys.items() if not self._is_row_id(name)]
        firsts = find_equal_rows(shared or list(keys.values()))
        return np.asarray(rows[firsts == np.arange(len(rows))])

    @cached_property
    def _outcomes(self) -> Array:
        return outcomes_of(self.targets, self._sample)

    def _keys(self, name: str) -> Array:
        return to_keys(self.columns[name].take(self._sample))

    def _count(self, name: str) -> int:
        values = self.columns[name]
        return len(values.names if isinstance(values, Categorical) else np.unique(values))

    def _is_coded(self, name: str) -> bool:
        """Whether its values look made up to tell things apart, like `P017` or 1 to 200."""
        values = self.columns[name]
        if isinstance(values, Categorical):
            return _share_matching(values, r"\d") > 0.9
        return _are_whole(values) and np.ptp(values) + 1 <= self._row_count / 2

    def _as_group(self, name: str) -> float:
        """How alike the targets of its rows are. Below 0 if it does not name groups."""
        values, words = self.columns[name], _words(name)
        is_person, is_id = _NAMES_A_PERSON.fullmatch(words), _NAMES_AN_ID.fullmatch(words)
        is_kind = not is_person and _NAMES_A_KIND.search(words)
        is_text = isinstance(values, Categorical)
        if (is_kind and not is_id) or (not is_person and self._is_time(name)):
            return -1
        is_coded = bool(is_id or (is_person and not is_text) or self._is_coded(name))
        keys = self._keys(name)
        is_long_number = _are_whole(keys) and keys.min() >= _LEAST_LONG_CODE
        if not (is_text or is_coded or is_long_number):
            return -1
        first, second, is_same = _neighbours(keys)
        count, are_people = len(np.unique(keys)), bool(is_person and is_coded)
        fewest = _FEWEST_PEOPLE if are_people else _FEWEST_IN_DOUBT
        # Another spelling of the target would hold out whole classes.
        if count < max(fewest, 2 * len(self.targets.names)) or not is_same.any():
            return -1
        alike, across = (
            likeness(self._outcomes[first[x]], self._outcomes[second[x]])
            for x in (is_same, ~is_same)
        )
        is_input = name not in self.dropped
        if count < _FEWEST_GROUPS and not are_people:  # A dozen machines, or ordinary categories.
            is_in_doubt = alike > 0.95 and not is_kind and self._has_own_inputs(name)
        elif not is_input and (is_person or (is_id and not is_kind and alike > 0.3)):
            return alike
        elif is_input and self.table.schema[name].declared:  # The user wants it as an input.
            is_in_doubt = bool(is_person) and alike > 0.8
        elif is_kind:  # An input, unless the target is simply looked up by it.
            is_in_doubt = alike > 0.95 and self._has_own_inputs(name)
        elif is_person:
            # In a table of users and items, the user is all that there is to learn from.
            ids = [other for other in self.columns if _NAMES_AN_ID.fullmatch(_words(other))]
            if not (is_in_doubt := len(self.columns) <= 3 and bool(set(ids) - {name})):
                return alike
        elif alike > 0.3 and self._has_own_inputs(name):
            if is_coded:
                return alike
            is_in_doubt = alike > (0.8 if is_text else 0.95)
        else:
            if not is_text and "id" not in words.split():  # `humid` or `floor_no` is a quantity.
                alike -= across
            # Equal words and texts may be copies, which stay together without asking.
            is_prose = _share_matching(values, r" .* ") > 0.5 or len(self.columns) == 1
            may_be_key = is_coded or (2 * count < len(keys) and not is_prose)
            least = 0.5 if is_id else 0.95 if may_be_key else np.inf
            are_many = self._count(name) >= min(_MANY_GROUPS, self._row_count / 25)
            is_in_doubt = is_input and alike > least and are_many
        if is_in_doubt:
            refuse_to_guess(
                f"Rows with the same {name} may belong together.",
                {_setting("group", name): f"to predict for a new {name}"},
            )
        return -1

    def _has_own_inputs(self, name: str) -> bool:
        """Whether most other columns tell its values apart, so that a model could do without it."""
        first, second, is_same = _neighbours(self._keys(name))
        telling = []
        others = [other for other in self.columns if other != name and other not in self.dropped]
        for other in others[:_MOST_COLUMNS]:
            values = self.columns[other].take(self._sample)
            keys = values.codes if isinstance(values, Categorical) else to_ranks(values)
            # Under a measurement, such as an age, the rows of neighbouring values are alike too.
            within, across = (
                likeness(keys[first[x]], keys[second[x]]) for x in (is_same, ~is_same)
            )
            telling.append(within - across > 0.5)
        return sum(telling) >= max(2, len(telling) / 2)

    def _is_time(self, name: str) -> bool:
        values, words = self.columns[name], _words(name)
        # A dropped column has been read as text.
        is_unparsed = name in self.dropped and _share_matching(values, r"^\d{4}-\d\d-\d\d") == 1
        if is_unparsed or self.table.schema[name].kind == "date":
            return not _NAMES_A_BIRTHDAY.search(words)
        if not _NAMES_A_TIME.fullmatch(words):
            return False
        if isinstance(values, Categorical):  # Such names are sorted as their times are.
            return _share_matching(values, r"^\d{4}[-/]?[QW\d]") == 1
        # A duration, or the year in which a car was built, is neither.
        times, counts = np.unique(values, return_counts=True)
        steps = np.diff(times)
        is_regular = len(steps) > 100 or not np.ptp(counts)
        is_clock = is_sorted(values) or (is_regular and len(np.unique(steps)) == 1)
        is_stamp = words.endswith("timestamp") or times[0] >= _LEAST_STAMP
        return bool(is_stamp or (len(steps) >= _FEWEST_GROUPS and is_clock))

    def _as_time(self, name: str, group: str | None) -> float:
        """How alike the targets of rows that are next in time are. 0 if too little to matter."""
        times = to_keys(self.columns[name])
        if not len(known := times[~np.isnan(times)]):
            return 0.0
        earlier = max(0, len(known) - _LATEST_ROWS)
        latest = np.flatnonzero(times >= np.partition(known, earlier)[earlier])
        shuffled = generator(0, "times").permutation(latest)
        rows = shuffled[np.argsort(times[shuffled], kind="stable")][-_LATEST_ROWS:]
        outcomes = outcomes_of(self.targets, rows)
        is_date = self.table.schema[name].kind == "date" or name in self.dropped
        least = 0.2 if is_date and is_sorted(times) else 0.5
        if outcomes.dtype.kind != "f" and is_sorted(outcomes):
            return 0.0
        # Copies, and the rows of one group, are alike for another reason.
        owners = [self.columns[group]] if group else self.columns.values()
        is_new = np.diff(find_equal_rows([to_keys(one.take(rows)) for one in owners])) != 0
        if not is_date:  # Rows of one year may be alike in any table that is sorted by year.
            is_new &= 4 * (np.diff(times[rows]) != 0).sum() > len(rows)
        if (alike := likeness(outcomes[1:][is_new], outcomes[:-1][is_new])) > least or group:
            return alike if alike > least else 0.0
        # Several series side by side, such as one for each shop.
        numbers = outcomes if outcomes.dtype.kind == "f" else 1.0 * (outcomes == outcomes[0])
        for values in list(self.columns.values())[:_MOST_COLUMNS]:
            series = np.unique(to_keys(values.take(rows)), return_inverse=True)[1]
            sizes = np.bincount(series)
            if 1 < len(sizes) < len(rows) / 5:
                first, second, is_same = _neighbours(series)
                is_next = is_same & (times[rows[first]] != times[rows[second]])
                rest = numbers - (np.bincount(series, numbers) / sizes)[series]
                is_series = 2 * is_next.sum() > len(rows) and rest.var() > 1e-3 * numbers.var()
                if is_series and likeness(rest[first[is_next]], rest[second[is_next]]) > 0.5:
                    return least
        return 0.0


def _setting(role: str, name: str) -> str:
    return shlex.quote(f"data.{role}={name}")
