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
    r"|store|shop|department|species)(id|code)?\b"
)
_NAMES_A_TIME = re.compile(
    r"(.* )?(date|datetime|timestamp|at)|created|(unix |epoch )?"
    r"(time|t|ts|second|minute|hour|day|week|month|year|period|step|frame)( index| step)?"
)
_NAMES_A_BIRTHDAY = re.compile(r"birth|\b(dob|born)\b")
_FEWEST_PEOPLE, _FEWEST_GROUPS = 5, 20
_ROWS_TO_JUDGE, _LATEST_ROWS, _MOST_COLUMNS = 5000, 20_000, 30


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)).lower()


def may_have_role(name: str) -> bool:
    """Whether a column must be read even if it is dropped, since its rows stay as related."""
    return any(
        one.fullmatch(_words(name)) for one in (_NAMES_AN_ID, _NAMES_A_PERSON, _NAMES_A_TIME)
    )


def to_keys(values: Values) -> Array:
    """Floats that are equal and ordered as the values are, with NaN where one is missing."""
    if isinstance(values, Categorical):
        return np.where(values.codes < 0, np.nan, values.codes)
    return np.asarray(values, float)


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
        elif (values[:100] % 1).any() or not np.diff(np.sort(values)).all():
            numbers.append(values)
    if dates and (others := [*numbers, *codes]):
        firsts = find_equal_rows(others)
        if np.mean(firsts == np.arange(len(firsts))) > 0.9:  # So few are equal by chance.
            numbers += dates
    return Inputs(numbers, codes, are_detailed=has_text)


def _share_matching(values: Categorical, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(values.names[:200], pattern)).as_py() or 0)


def _may_be_numbering(values: Array) -> bool:
    """Whether they are whole numbers, with a range that the rows could fill twice."""
    return not (values[:100] % 1).any() and _FEWEST_GROUPS <= np.ptp(values) + 1 <= len(values) / 2


def _neighbours(keys: Array) -> tuple[Array, Array, Array]:
    """Pairs of rows that are next to each other by key, and whether their keys are equal."""
    order = np.argsort(keys, kind="stable")
    return order[:-1], order[1:], keys[order[:-1]] == keys[order[1:]]


@dataclass(frozen=True)
class RoleFinder:
    table: ParsedTable
    columns: Mapping[str, Values]
    """Those with no role, for the examples that are to be split."""
    dropped: Collection[str]
    targets: Targets

    def find(self) -> dict[str, str]:
        """The `group` or the `time`, or neither. Stops if the file can be read in two ways."""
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
        return {"time": time} if time else {"group": group} if group else {}

    @cached_property
    def _sample(self) -> Array:
        """Rows in random order, without copies, and so many that some pairs share a small group."""
        count = len(to_keys(next(iter(self.columns.values()))))
        size = max(_ROWS_TO_JUDGE, 20 * int(np.sqrt(count)))
        rows = generator(0, "roles").permutation(count)[:size]
        firsts = find_equal_rows([to_keys(one.take(rows)) for one in self.columns.values()])
        return np.asarray(rows[firsts == np.arange(len(rows))])

    @cached_property
    def _outcomes(self) -> Array:
        return outcomes_of(self.targets, self._sample)

    def _keys(self, name: str) -> Array:
        return to_keys(self.columns[name].take(self._sample))

    def _count(self, name: str) -> int:
        values = self.columns[name]
        return len(values.names if isinstance(values, Categorical) else np.unique(values))

    def _as_group(self, name: str) -> float:
        """How alike the targets of its rows are. Below 0 if it does not name groups."""
        values, words = self.columns[name], _words(name)
        is_person, is_id = _NAMES_A_PERSON.fullmatch(words), _NAMES_AN_ID.fullmatch(words)
        if not is_person and (_NAMES_A_KIND.search(words) or self._is_time(name)):
            return -1
        if isinstance(values, Categorical):
            count = len(values.names)
            is_coded = is_id or (count >= _FEWEST_PEOPLE and _share_matching(values, r"\d") > 0.9)
        elif is_person or is_id or _may_be_numbering(values):
            count, is_coded = self._count(name), True
        else:
            return -1
        if count < (_FEWEST_PEOPLE if is_person and is_coded else _FEWEST_GROUPS):
            return -1
        first, second, is_same = _neighbours(self._keys(name))
        if not is_same.any():
            return -1
        alike = likeness(self._outcomes[first[is_same]], self._outcomes[second[is_same]])
        if name in self.dropped:
            return alike if is_person or alike > 0.3 else -1
        if self.table.schema[name].declared:  # The user wants it as an input.
            is_in_doubt = bool(is_person) and alike > 0.8
        elif is_person:
            # In a table of users and items, the user is all that there is to learn from.
            ids = [other for other in self.columns if _NAMES_AN_ID.fullmatch(_words(other))]
            if not (is_in_doubt := len(self.columns) <= 3 and bool(set(ids) - {name})):
                return alike
        elif alike > 0.3 and self._has_own_inputs(name):
            if is_coded:
                return alike
            is_in_doubt = alike > 0.8
        else:
            is_name = is_id or (is_coded and isinstance(values, Categorical))
            are_small = 25 * count >= len(to_keys(values))
            is_in_doubt = bool(is_name) and are_small and alike > (0.5 if is_id else 0.95)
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
        for other in [other for other in self.columns if other != name][:_MOST_COLUMNS]:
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
        if self.table.schema[name].kind == "date":
            return not _NAMES_A_BIRTHDAY.search(words)
        if not _NAMES_A_TIME.fullmatch(words):
            return False
        if isinstance(values, Categorical):  # Such names are sorted as their times are.
            return _share_matching(values, r"^\d{4}[-/]?[QW\d]") == 1
        # A duration, or the year in which a car was built, is neither.
        steps = np.diff(np.unique(values))
        is_clock = is_sorted(values) or (len(steps) > 100 and not np.ptp(steps))
        return bool(len(steps) >= _FEWEST_GROUPS and is_clock) or words.endswith("timestamp")

    def _as_time(self, name: str, group: str | None) -> float:
        """How alike the targets of rows that are next in time are. 0 if too little to matter."""
        times = to_keys(self.columns[name])
        shuffled = generator(0, "times").permutation(np.flatnonzero(~np.isnan(times)))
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
