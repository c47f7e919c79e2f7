"""Open the MLflow UI on this home, on loopback."""

import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from runner.cli.servers import Server, free_port, serving_mlflow, serving_tensorboard
from runner.core.status import Status
from runner.errors import ConfigError, TrialrunError
from runner.store.folder import TENSORBOARD, TRIALS, Folder, SweepFolder
from runner.store.home import Home
from runner.store.result import Result
from runner.tracking.address import UI_FILE, Address
from runner.utils.files import write_text
from runner.utils.terminal import say, warn

if TYPE_CHECKING:
    from runner.tracking.mirror import Mirror
    from runner.tracking.runs import Record

_MLFLOW_PORT, _TENSORBOARD_PORT = 5000, 6006
_SECONDS_BETWEEN_LOOKS = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help=f"default: the first free one from {_MLFLOW_PORT}")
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
            _mlflow(home, free_port(arguments.port, _MLFLOW_PORT))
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
    with serving_mlflow(address, port) as server, ExitStack() as stack:
        write_text(home.path / UI_FILE, f"{os.getpid()} {server.url}")
        stack.callback((home.path / UI_FILE).unlink, missing_ok=True)
        results = _recorded_at(address, home)
        for folder, _ in results:
            if problem := mirrors.sync(folder, revive=False):
                warn(problem)
        server.wait_until_ready()
        _print_links(server, mirror, results)
        say('To keep the columns after a reload or Back, click "Override saved view".')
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
    from runner.tracking.views import experiment_view, table_link

    members: dict[str, list[tuple[Record, Result]]] = {}
    links, of_a_sweep = {}, {}
    for folder, result in results:
        with suppress(TrialrunError):  # A damaged folder has had its warning.
            if run := mirror.find(folder):
                members[run.experiment] = [*members.pop(run.experiment, []), (run, result)]
                if isinstance(folder, SweepFolder):
                    link = table_link(run.experiment, run.id)
                    of_a_sweep = {f"the trials of {folder.ref}": link}
    for experiment in reversed(members):
        name = mirror.client.get_experiment(experiment).name
        links[name] = experiment_view(mirror.client, experiment, members[experiment])
    if not links:
        print(server.url, flush=True)
    for title, link in (links | of_a_sweep).items():
        say(f"{title}:")
        print(f"{server.url}/{link}", flush=True)
