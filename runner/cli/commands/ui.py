"""Open the MLflow UI on this home, on loopback."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from runner.cli.servers import Server, free_port, serving_mlflow, serving_tensorboard
from runner.core.status import Status
from runner.errors import ConfigError, TrialrunError
from runner.store.folder import TENSORBOARD, TRIALS, Folder, SweepFolder
from runner.store.home import Home
from runner.store.result import Result
from runner.tracking.address import UI_PORT, Address
from runner.utils.terminal import say, warn

if TYPE_CHECKING:
    from runner.tracking.mirror import Mirror

_TENSORBOARD_PORT = 6006
_SECONDS_BETWEEN_LOOKS = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help=f"default: the first free one from {UI_PORT}")
    parser.add_argument("--tensorboard", action="store_true", help="open TensorBoard instead")


def execute(arguments: Namespace) -> int:
    home: Home = arguments.home
    if not any(home.folders()):
        raise ConfigError(
            f"There are no runs in {home.path}. Train one, or name their home with --home."
        )
    with suppress(KeyboardInterrupt):
        if arguments.tensorboard:
            _tensorboard(home, free_port(arguments.port, _TENSORBOARD_PORT))
        else:
            _mlflow(home, free_port(arguments.port, UI_PORT))
    return 0


def _tensorboard(home: Home, port: int) -> None:
    if not any(any(home.path.glob(f"{runs}/{TENSORBOARD}")) for runs in ("*/*", f"*/*/{TRIALS}/*")):
        raise ConfigError(
            f"No run in {home.path} has files for TensorBoard. Train with "
            "diagnostics.tensorboard=true."
        )
    say("Starting TensorBoard…")
    with serving_tensorboard(home.path, port) as server:
        server.wait_until_ready()
        print(server.url, flush=True)
        say("Press Ctrl-C to stop.")
        server.process.wait()
        server.require_alive()


def _mlflow(home: Home, port: int) -> None:
    say("Starting MLflow…")
    from runner.tracking.mirror import Mirrors

    address, mirrors = Address.from_home(home), Mirrors()
    with mirrors.at(address) as mirror:
        pass
    with serving_mlflow(address, port) as server:
        results = _recorded_at(address, home)
        for folder, _ in results:
            if problem := mirrors.sync(folder, revive=False):
                warn(problem)
        server.wait_until_ready()
        _print_links(server, mirror, results)
        say("Press Ctrl-C to stop.")
        watched = _running(results)
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            server.require_alive()
            # A run that is killed cannot say so itself.
            still = _running(home.results())
            for folder in watched - still:
                if folder.exists:
                    mirrors.sync(folder, revive=False)
            watched = still


def _running(results: Iterable[tuple[Folder, Result]]) -> set[Folder]:
    return {folder for folder, result in results if result.status is Status.RUNNING}


def _recorded_at(address: Address, home: Home) -> list[tuple[Folder, Result]]:
    here, elsewhere = [], set()
    for folder, result in home.results():
        try:
            found = Address.of(folder)
        except TrialrunError as error:
            warn(str(error))
            continue
        if found.uri == address.uri:
            here.append((folder, result))
        else:
            elsewhere.add(str(found))
    for store in sorted(elsewhere):
        say(f"Some runs are recorded at {store}, and are not shown here.")
    return here


def _print_links(server: Server, mirror: "Mirror", results: list[tuple[Folder, Result]]) -> None:
    """A link for each experiment, the most recently used first, and one for the newest sweep."""
    from runner.tracking.store import experiment_id
    from runner.tracking.views import experiment_view

    def table_of(name: str) -> str:
        members = [(folder, result) for folder, result in results if result.name == name]
        experiment = experiment_id(mirror.client, mirror.address, name)
        return experiment_view(mirror.client, experiment, members)

    if not results:
        print(server.url, flush=True)
    views = {}
    for name in dict.fromkeys(result.name for _, result in reversed(results)):
        views[name] = partial(table_of, name)
    for sweep in [folder for folder, _ in results if isinstance(folder, SweepFolder)][-1:]:
        views[f"the trials of {sweep.ref}"] = partial(mirror.table_of, sweep)
    for title, view in views.items():
        with suppress(TrialrunError):  # A deleted experiment has had its warning.
            url = f"{server.url}/{view()}"
            say(f"{title}:")
            print(url, flush=True)
