"""Arguments that the subcommands share."""

import importlib
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rich.table import Column, Table

from runner.artifacts.references import InRun, Location, find_folder, find_model
from runner.config.compose import Composer
from runner.config.config import Config
from runner.config.overrides import key_of, parse_overrides
from runner.core.workload import find_workloads
from runner.errors import ConfigError
from runner.store.folder import Folder, SweepFolder
from runner.store.home import Home
from runner.store.result import Result
from runner.usercode import user_code
from runner.utils.files import remove_abandoned
from runner.utils.importing import import_tensorflow
from runner.utils.terminal import capture_noise, results, show

if TYPE_CHECKING:
    from runner.artifacts.loading import Trained

REF_HELP = "an id or the start of one, NAME/ID, SWEEP/17, a folder, an MLflow run id, or last"


def add_ref(parser: ArgumentParser, *, optional: bool = False, help: str = REF_HELP) -> None:
    parser.add_argument("ref", metavar="REF", nargs="?" if optional else None, help=help)
    parser.add_argument(
        "--trust",
        action="store_true",
        help="fetch a run from MLflow even if it names code that is not trialrun's",
    )


def add_model(parser: ArgumentParser) -> None:
    what = f"{REF_HELP}, perhaps with @last or @STEP; or an exported file, or its URL"
    parser.add_argument("ref", metavar="REF", help=what)
    parser.add_argument(
        "--trust", action="store_true", help="let it name code that is not trialrun's"
    )


def add_force(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="replace files that are in the output folder"
    )


def add_format_options(parser: ArgumentParser) -> None:
    for module in _import_format_options():
        module.add_arguments(parser)


def read_format_options(arguments: Namespace) -> dict[str, Any]:
    """What the user has stated of the format of a file."""
    stated: dict[str, Any] = {}
    for module in _import_format_options():
        stated |= module.read_arguments(arguments)
    return stated


def _import_format_options() -> list[ModuleType]:
    names = (workload.format_options for workload in find_workloads().values())
    return [importlib.import_module(name) for name in names if name]


def model_of(arguments: Namespace) -> Location:
    return find_model(arguments.home, arguments.ref, trust=arguments.trust)


def trained_model(arguments: Namespace) -> AbstractContextManager["Trained"]:
    return open_trained(model_of(arguments))


@contextmanager
def open_trained(location: Location) -> Iterator["Trained"]:
    """While it is entered, a run's own code can be imported and the libraries are kept quiet."""
    with (
        capture_noise(),
        user_code.importable(location.folder.code if isinstance(location, InRun) else None),
    ):
        import_tensorflow()
        from runner.artifacts.loading import load
        from runner.backends.local import use_first_gpu

        use_first_gpu()
        yield load(location)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(path)
        yield
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be written: {error.strerror}. Choose another --output."
        ) from error


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def add_changes(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings to change")
    parser.add_argument("--config-dir", "-cd", help="a folder of your own config groups")
    parser.add_argument(
        "--current-code",
        action="store_true",
        help="import your Python files as they are now, not as the run stored them",
    )


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)


def folder_of(arguments: Namespace) -> Folder:
    typed = parse_overrides(
        word for word in getattr(arguments, "overrides", []) if key_of(word) == "tracking.uri"
    )
    return find_folder(
        arguments.home, arguments.ref, uri=typed[-1].value if typed else None, trust=arguments.trust
    )


def describe_as_json(folder: Folder, result: Result) -> dict[str, Any]:
    """What `--json` prints for a run or a sweep."""
    kind = "sweep" if isinstance(folder, SweepFolder) else "run"
    return result.model_dump() | {"kind": kind, "folder": folder.path}


def print_table(headings: Sequence[str] | None, rows: Sequence[Sequence[str]]) -> None:
    """Without headings, each row is a label and its value."""
    columns = (Column(heading, overflow="fold") for heading in headings or ["", ""])
    table = Table(*columns, box=None, pad_edge=False, show_header=bool(headings))
    for row in rows:
        table.add_row(*row)
    show(table, results)


def exit_code_of(folder: Folder | None) -> int:
    return folder.result().exit_code if folder else 0


def config_for_new_run(source: Folder) -> Config:
    """Its config, less what would pause a run that is made from it, or overwrite its export."""
    unset = dict.fromkeys(("id", "train.stop_at", "train.export_to"))
    return source.config().with_values(unset | {"home": str(Home.of(source).path)})


def amend_config(stored: Config, arguments: Namespace) -> Config:
    overrides = parse_overrides(arguments.overrides)
    return Config.new(Composer(arguments.config_dir).amend(stored.tree, overrides))
