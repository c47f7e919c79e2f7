"""The description at the top of a run's page in MLflow, in Markdown.

Ours lies between two comments, the second with its checksum. Text around them is a user's and is
kept. If they have changed or removed our part, the whole description is theirs from then on.
"""

import re
import shlex
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from runner.config.config import Config
from runner.config.overrides import key_of
from runner.core.status import Status
from runner.errors import TrialrunError
from runner.store.folder import EXPLANATION, MODEL, PLOTS, REPORT, Folder, SweepFolder
from runner.store.provenance import Parent
from runner.store.result import Result, SweepState
from runner.store.scores import main_curves, tested_scores, under, validation_scores
from runner.store.standings import Standings
from runner.tracking import views
from runner.tracking.description import SOURCE_RUN_TAG, UUID_TAG, changed_settings
from runner.tracking.identity import find_by_id
from runner.tracking.runs import Record, Runs
from runner.utils.redaction import masking_known
from runner.utils.terminal import number, printable

NOTE_TAG = "mlflow.note.content"

_OPENING = "<!-- Written by trialrun. Add your own text above or below. -->\n\n"
_OURS = re.compile(rf"{re.escape(_OPENING)}(.*)\n\n<!-- trialrun ([0-9a-f]{{8}}) -->", re.DOTALL)
# MLflow 2 cuts a tag at 5,000 characters. Ours leaves room for a user's text.
_LONGEST_NOTE = 5000
_LONGEST_OWN_PART = 3800
_LONGEST_LINE = 600
_MOST_CONFIGS = 8
_MOST_SCORES = 16
_MARKDOWN = re.compile(r"[<&|*~`\\\n]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_])")


def note(runs: Runs, run: Record, folder: Folder, config: Config, result: Result) -> dict[str, str]:
    """The tag with an up-to-date description, unless that would change what a user wrote."""
    return _write_our_part(run, _paragraphs(runs, run, folder, config, result))


def replaced_note(run: Record, uuid: str) -> dict[str, str]:
    link = views.search_link(run.experiment, f"tags.`{UUID_TAG}` = '{uuid}'")
    why = "a resume changed its metrics, and MLflow cannot delete a metric"
    return _write_our_part(run, [f"**Replaced by [a new run]({link})**: {why}."])


def _write_our_part(run: Record, paragraphs: Iterable[str]) -> dict[str, str]:
    present = run.tags.get(NOTE_TAG, "")
    found = _OURS.search(present)
    if present.strip() and not (found and _checksum(found[1]) == found[2]):
        return {}
    before, after = (present[: found.start()], present[found.end() :]) if found else ("", "")
    text = ""
    for part in map(masking_known(), filter(None, paragraphs)):
        if len(longer := f"{text}\n\n{part}".lstrip()) <= _LONGEST_OWN_PART:
            text = longer
    whole = f"{before}{_OPENING}{text}\n\n<!-- trialrun {_checksum(text)} -->{after}"
    return {NOTE_TAG: whole} if len(whole) <= _LONGEST_NOTE else {}


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _paragraphs(
    runs: Runs, run: Record, folder: Folder, config: Config, result: Result
) -> Iterator[str]:
    """The paragraphs. Until it is unfolded, MLflow shows four lines, and links work in two."""
    if isinstance(folder, SweepFolder) and isinstance(result, SweepState):
        yield from _describe_sweep(runs, run, folder, result)
    else:
        yield from _describe_run(run, folder, result)
    source = folder.provenance().source
    origin = (
        f"The {source.made_by} of {_link_source(run, source)}, started" if source else "Started"
    )
    # Not as a block of code, which does not wrap and would widen the whole page.
    typed = re.sub(r"[`\n]", " ", _cut(shlex.join(result.overrides)))
    yield f"{origin} with `{typed}`" if typed else f"{origin} with no overrides."
    if changed := changed_settings(config, folder.provenance()):
        now = _escape(" ".join(f"{key}={value}" for key, value in changed.items()))
        yield f"A resume has changed it to {now}."
    commands = _commands(folder, config, result, may_rerun=not source)
    yield "To use it:\n\n" + "\n".join(f"    {printable(command)}" for command in commands)


def _link_source(run: Record, source: Parent) -> str:
    name, run_id = _escape(source.id), run.tags.get(SOURCE_RUN_TAG)
    return f"[{name}]({views.run_link(run_id)})" if run_id else name


def _link_explanation(run: Record, folder: Folder) -> str:
    plot = f"{PLOTS}/importance.png"
    return views.artifact_link(run, plot if (folder.path / plot).exists() else EXPLANATION)


def _describe_run(run: Record, folder: Folder, result: Result) -> Iterator[str]:
    best, rows = result.best, main_curves(result.metrics, result.objective.metric)
    last = {name: value for name, value in result.metrics.items() if not name.startswith("test/")}
    reached = f" at step {result.step:,}" if result.step else ""
    headline, ending = [], f"{_status(result)}{reached}{_reason(result)}"
    if best.value is not None:
        moment = f" at the best step, {best.step:,}" if best.step else ""
        headline.append(f"{_score(result)}{moment}.")
    if rows and result.step:
        pages = (
            f"[{_escape(row[-1].partition('/')[2])}]({views.curves_link(run, row)})" for row in rows
        )
        headline.append(f"Curves: {', '.join(pages)}")
        values = " and ".join(f"{_escape(name)} {number(last[name])}" for name in rows[0])
        ending += f" Last values: {values}."
    if (folder.path / EXPLANATION).exists():
        headline.append(f"· [Explanation]({_link_explanation(run, folder)})")
    yield f"{' '.join(headline)}\n{ending}".lstrip()
    yield _warning(result)
    at_best = validation_scores(folder, result) | tested_scores(result)
    names = [*at_best, *(name for row in rows for name in row if name not in at_best)]
    columns = {"best weights": at_best} | ({"last step": last} if result.step else {})
    if winners := under("winner", result.metrics):
        own = {name.removeprefix("winner/"): value for name, value in winners.items()}
        columns = {"ensemble": at_best, "the sweep's winner": own}
    yield _scores(result, names, columns)


def _describe_sweep(
    runs: Runs, run: Record, folder: SweepFolder, state: SweepState
) -> Iterator[str]:
    pages = {
        "Table of trials": views.table_link(run.experiment, run.id),
        "Curves": views.charts_link(run.experiment, run.id),
        **({"Report": views.artifact_link(run, REPORT)} if (folder.path / REPORT).exists() else {}),
    }
    best = folder.trial(state.winner.trial) if state.winner else None
    if best and (best.path / EXPLANATION).exists() and (explained := find_by_id(runs, best)):
        pages["Explanation"] = _link_explanation(explained, best)
    counts = ", ".join(f"{count} {status}" for status, count in _count(folder, state).items())
    progress = f"{_status(state)}{_reason(state)} Trials: {counts or 'none yet'}."
    menu = " · ".join(f"[{title}]({link})" for title, link in pages.items())
    if state.status is Status.RUNNING or not state.winner:
        yield f"{progress} {menu}"
        return
    standings = None
    with suppress(TrialrunError):
        standings = Standings.read(folder)
    step = f" The best step of trial {state.winner.trial} is {number(state.best.step)}."
    headline = f"{_score(state)} for the config of trial {state.winner.trial}. {menu}"
    yield f"{headline}\n{' '.join([*_margin(standings), progress])}{step}"
    yield _warning(state)
    if standings:
        rows = [config.cells for config in standings.configs[:_MOST_CONFIGS]]
        yield _table(standings.headings, rows)
    scores = validation_scores(folder, state) | tested_scores(state)
    yield _scores(state, list(scores), {"mean of the best config": scores})


def _count(folder: SweepFolder, state: SweepState) -> dict[Status, int]:
    """A sweep that is killed leaves counts from a moment before."""
    if state.status is Status.RUNNING or Status.RUNNING not in state.counts:
        return state.counts
    counts = Counter[Status]()
    for trial in map(folder.trial, folder.trial_numbers()):
        with suppress(TrialrunError):  # Recording the trial reports it.
            counts[trial.result().status] += 1
    return counts


def _margin(standings: Standings | None) -> Iterator[str]:
    if standings and standings.verdict:  # It has one if there is a runner-up to speak of.
        first, second = (config.mean or 0.0 for config in standings.configs[:2])
        yield f"The runner-up has {number(second)} ({number(second - first, 2, '+')})."
        yield standings.verdict


def _score(result: Result) -> str:
    metric = result.objective.metric
    score, guessed = f"**{_escape(metric)} {number(result.best.value)}**", f"baseline/{metric}"
    has_baseline = result.baseline and guessed in result.metrics
    return f"{score} (baseline {number(result.metrics[guessed])})" if has_baseline else score


def _warning(result: Result) -> str:
    splits = " or ".join(result.baseline.unbeaten) if result.baseline else ""
    return splits and f"**The model does not beat the baseline by more than chance on {splits}.**"


def _status(result: Result) -> str:
    return result.status.replace("_", " ").capitalize()


def _reason(result: Result) -> str:
    is_plain = not result.reason or (result.status is Status.FINISHED and not result.exit_code)
    return "." if is_plain else f": {_escape(result.reason).rstrip('.')}."


def _scores(
    result: Result, names: Sequence[str], columns: dict[str, dict[str, float | None]]
) -> str:
    if result.baseline:
        keys = {name: f"baseline/{name}" for name in names}
        guessed = {name: result.metrics[key] for name, key in keys.items() if key in result.metrics}
        columns = columns | {f"baseline: {result.baseline.name}": guessed}
    rows = [
        [name, *(number(column[name]) if name in column else "" for column in columns.values())]
        for name in names[:_MOST_SCORES]
    ]
    return _table(["metric", *columns], rows)


def _commands(folder: Folder, config: Config, result: Result, *, may_rerun: bool) -> list[str]:
    ref = shlex.quote(f"{result.name}/{result.id}")
    commands = [f"show {ref}"]
    if result.status is Status.DIVERGED and not isinstance(result, SweepState):
        commands.append(f"postmortem {ref}")
    elif not (result.status.is_final or result.status is Status.RUNNING or folder.sweep):
        commands.append(f"resume {ref}")
    if (folder.path / MODEL).exists() or getattr(result, "winner", None):
        commands += [f"evaluate {ref}", f"predict {ref} INPUT"]
    if may_rerun:
        commands.append(f"rerun {ref}")
    typed = (folder.sweep.result() if folder.sweep else result).overrides
    home = f" --home {shlex.quote(config.tree['home'])}" if "home" in map(key_of, typed) else ""
    return [f"trialrun {command}{home}" for command in commands]


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    # MLflow leaves no space between columns, or after a table.
    lines = [[f"{_escape(cell)} &emsp;" for cell in row] for row in (headings, *rows)]
    lines.insert(1, ["---"] * len(headings))
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{table}\n\n&nbsp;" if rows else ""


def _escape(text: str) -> str:
    """A name or a value, in which nothing is taken for Markdown or HTML."""
    return _MARKDOWN.sub(lambda match: f"&#{ord(match[0])};", _cut(text))


def _cut(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}…"
