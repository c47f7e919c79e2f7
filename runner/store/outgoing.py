"""What may leave the machine: which files of a folder, and each without secrets and records.

A file goes only if it is listed here or in `tracking.files`. The log does not, and nor does the
message of an error, since either can quote the data.
"""

import csv
import html
import io
import json
import os
import re
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.config.tree import from_yaml, to_yaml
from runner.core.status import Status
from runner.store import inputs, journal
from runner.store.folder import (
    ADAPTED,
    CONFIG,
    DIFF,
    ENSEMBLE,
    EXPLANATION,
    HELD_OUT,
    HOOK_FILES,
    JOURNAL,
    MEMBERS,
    OUTPUTS,
    PLAN,
    PLOTS,
    PROVENANCE,
    RECORDS,
    REPORT,
    SIGNATURE,
    STANDINGS,
    SWEEP_OUTPUTS,
    TABLE,
    TRIALS,
    Folder,
    SweepFolder,
    is_without_records,
)
from runner.store.formats import with_checksum, without_checksum
from runner.store.logged import LOGGED_FILES, LOGGED_VALUES
from runner.store.result import Result
from runner.usercode import user_files
from runner.usercode.script_files import HYDRA_FOLDER, ScriptFile
from runner.usercode.user_files import Withheld
from runner.utils.files import to_json
from runner.utils.redaction import masked_lines, masking_known, redact_layers, redact_values, screen
from runner.utils.terminal import warn

_RESULTS = (Folder.result_name, SweepFolder.result_name)
FILES = (
    *(CONFIG, PROVENANCE, SIGNATURE, ADAPTED, HELD_OUT, *_RESULTS),
    *(DIFF, JOURNAL, EXPLANATION, ENSEMBLE, PLAN, STANDINGS, *SWEEP_OUTPUTS, LOGGED_VALUES),
)
_WRITTEN = (HOOK_FILES, LOGGED_FILES)
_PATTERNS = (
    *("code/**/*.py", f"code/{HYDRA_FOLDER}/**/*.yaml", *_WRITTEN),
    *(f"{MEMBERS}/*/{CONFIG}", f"{MEMBERS}/*/{SIGNATURE}"),
)
_OUR_ARTIFACTS = (
    *(*FILES, *RECORDS, *_WRITTEN, MEMBERS, user_files.WITHHELD),
    *("code", "model", "checkpoints", "stages", "outputs", "resume"),
)
_LARGEST_SCREENED = 16 << 20
_FIRST_SIGNAL_CODE = 128
_UNSENT_MESSAGE = "(the message is in the run's folder)"
_FAILURES = (Status.FAILED, Status.INTERRUPTED)
_FAILURE_IN_REPORT = re.compile(rf"(<td>(?:{'|'.join(_FAILURES)})</td><td>)([^<]+)")


def files_of(folder: Folder) -> dict[str, Path]:
    """The files that go, other than the model and checkpoints, by their paths in the folder."""
    path, present = folder.path, set(os.listdir(folder.path))
    found = [path / name for name in FILES if name in present]
    found += [file for file in path.glob(f"{PLOTS}/*.png") if is_without_records(file.stem)]
    for pattern in _PATTERNS:
        found += user_files.matching(path, pattern)
    tree = folder.config().tree
    records = (*RECORDS, OUTPUTS) if ScriptFile.named_in(tree) else RECORDS
    for pattern in tree["tracking"]["files"]:
        # The run's own records go only by name, so that `*.csv` does not send its worst rows.
        is_record = Path(pattern).parts[0] in records
        found += user_files.matching(path if is_record else path / "code", pattern)
    return {str(file.relative_to(path)): file for file in found}


def artifact_name(name: str) -> str:
    """What the user logged has the path that they gave it, unless that is one of ours."""
    inside = name.removeprefix(f"{LOGGED_FILES}/")
    return name if inside.partition("/")[0] in _OUR_ARTIFACTS else inside


def content_of(folder: Folder, name: str) -> bytes | Path:
    """A file as it may leave. It is given as its path if that changes nothing."""
    file = folder.path / name
    if name == JOURNAL:  # It may grow while it is sent.
        return journal.whole_lines(file)
    if file.suffix == ".png" or name in (ADAPTED, HELD_OUT):
        return file
    is_ours = name in FILES or name.startswith(f"{MEMBERS}/")
    if not is_ours and file.suffix != ".py" and file.stat().st_size > _LARGEST_SCREENED:
        with file.open("rb") as stream:
            # A file of `tracking.files` was asked for by name. A hook's text was not.
            if name.partition("/")[0] not in _WRITTEN or b"\0" in stream.read(_LARGEST_SCREENED):
                return file
    content = file.read_bytes()
    if name == DIFF:  # It was screened as it was made.
        return content
    if is_ours:
        text = content.decode(errors="surrogateescape")
        return _screen_ours(folder, file.name, text).encode(errors="surrogateescape")
    clean = content if b"\0" in content else screen(content, name)
    return file if clean == content else clean


def withheld(folder: Folder) -> Withheld:
    """What a copy of the folder that is made from `files_of` lacks."""
    code, sent = folder.path / "code", files_of(folder)
    known = Withheld.read(code)
    files, secrets = dict(known.files), {}
    if not folder.sweep:
        files |= _named_files(folder)
    for file in (*code.rglob("*.py"), *user_files.kept_in(code)):
        name = str(file.relative_to(code))
        if f"code/{name}" not in sent:
            files[name] = user_files.digest(file)
            continue
        files.pop(name, None)
        screened = content_of(folder, f"code/{name}")
        if isinstance(screened, bytes):
            secrets[name] = masked_lines(screened)
        elif name in known.secrets:  # It came from MLflow, with its masks.
            secrets[name] = masked_lines(file.read_bytes())
    local = (file for name in RECORDS for file in user_files.matching(folder.path, name))
    records = {str(file.relative_to(folder.path)) for file in local} - sent.keys()
    secrets = {name: lines for name, lines in secrets.items() if lines}
    return Withheld(is_copy=True, files=files, secrets=secrets, records=sorted(records))


def unsent_inputs(folder: Folder) -> list[str]:
    """The files that the code names and MLflow lacks. The code may have logged one itself."""
    places = (f"{LOGGED_FILES}/**/*", f"{TRIALS}/*/{LOGGED_FILES}/**/*")
    logged = {file.name for place in places for file in folder.path.glob(place)}
    return sorted(name for name in withheld(folder).files if Path(name).name not in logged)


def _named_files(folder: Folder) -> dict[str, str | None]:
    """The files that the code itself names in the working folder, each with its digest."""
    return {
        name: None if one.is_secret else one.sha256
        for name, one in inputs.read(folder).items()
        if one.named_by != "setting"
        and Path(name).suffix
        and not ("*" in name or os.path.isabs(name) or user_files.is_hidden(Path(name)))
    }


def result_of(result: Result) -> Result:
    """The result without the message of an error, which a retried trial has while interrupted."""
    is_retried = result.status is Status.INTERRUPTED and 0 < result.exit_code < _FIRST_SIGNAL_CODE
    if result.status is Status.FAILED or is_retried:
        return result.model_copy(update={"reason": _without_message(result.reason)})
    return result


def _without_message(reason: str) -> str:
    kind = re.match(r"\w+(Error|Exception)\b", reason)
    return reason and f"{kind[0] if kind else 'an error'} {_UNSENT_MESSAGE}"


def _screen_ours(folder: Folder, name: str, text: str) -> str:
    """One of our own files. Its settings are masked again, since more secrets may be known now."""
    if name == SIGNATURE:
        return _screen_signature(text)
    if name == CONFIG:
        return _rewrite(text, from_yaml, redact_values, to_yaml)
    if name in (PROVENANCE, PLAN, LOGGED_VALUES):
        return _rewrite(text, json.loads, redact_values, _as_json)
    if name in _RESULTS:
        return _rewrite(text, json.loads, lambda raw: _screen_result(folder, raw), _as_json)
    if name == TABLE:
        return masking_known()(_table_without_messages(text))
    if name == REPORT:
        text = _FAILURE_IN_REPORT.sub(lambda found: found[1] + _without_message(found[2]), text)
        own = folder.result()
        if (reason := result_of(own).reason) != own.reason:
            escaped = html.escape(own.reason).replace("&#x27;", "&#39;").replace("&quot;", "&#34;")
            text = text.replace(escaped, reason)
    return _rewrite(text, str, masking_known(), str)


def _as_json(value: Any) -> str:
    return to_json(value, indent=2) + "\n"


def _rewrite(
    text: str,
    parse: Callable[[str], Any],
    change: Callable[[Any], Any],
    spell: Callable[[Any], str],
) -> str:
    body = without_checksum(text)
    stored = parse(body)
    changed = change(stored)
    if changed == stored:
        return text
    return spell(changed) if body == text else with_checksum(spell(changed))


def _screen_result(folder: Folder, raw: dict[str, Any]) -> dict[str, Any]:
    result = result_of(folder.result_type.model_validate(raw))
    return raw | {"reason": masking_known()(result.reason), "overrides": result.overrides}


def _table_without_messages(text: str) -> str:
    rows = list(csv.DictReader(io.StringIO(text)))
    if not (failed := [row for row in rows if row["status"] in _FAILURES]):
        return text
    for row in failed:
        row["reason"] = _without_message(row["reason"])
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue()


def _screen_signature(text: str) -> str:
    stored = json.loads(text)
    before = stored.get("settings", {})
    settings = redact_values(before)
    return text if settings == before else json.dumps(stored | {"settings": settings}, indent=1)


def _screen_keras_config(text: str) -> str:
    return _rewrite(text, json.loads, redact_layers, json.dumps)


def screen_model(file: Path, into: Path) -> Path:
    """A model's file as it may leave: itself, or a copy without secrets in the folder `into`."""
    copy = into / file.name
    if file.name == SIGNATURE:
        copy.write_text(_screen_signature(file.read_text("utf-8")), "utf-8")
        return copy
    if not (file.is_file() and zipfile.is_zipfile(file)):
        return file
    with zipfile.ZipFile(file) as archive:
        names = {"config.json", SIGNATURE}.intersection(archive.namelist())
        texts = {name: archive.read(name).decode() for name in names}
        screens = {"config.json": _screen_keras_config, SIGNATURE: _screen_signature}
        clean = {name: screens[name](text) for name, text in texts.items()}
        if clean == texts:
            return file
        if clean.get("config.json") != texts.get("config.json"):
            warn(f"a secret among the layers' arguments is masked in the copy of {file}.")
        with zipfile.ZipFile(copy, "w") as screened:
            for member in archive.infolist():
                if member.filename in clean:
                    screened.writestr(member, clean[member.filename])
                    continue
                with archive.open(member) as source, screened.open(member, "w") as target:
                    shutil.copyfileobj(source, target)
    return copy
