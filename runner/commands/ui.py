"""Open the MLflow UI on this home, on loopback."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from runner.errors import ConfigError, TrialrunError
from runner.record.folder import Folder
from runner.record.home import Home
from runner.record.result import Result
from runner.servers import Server, free_port, serving_mlflow
from runner.status import Status
from runner.terminal import say, warn
from runner.tracking.address import Address

if TYPE_CHECKING:
    from runner.tracking.mirror import Mirror

_DEFAULT_PORT = 5000
_SECONDS_BETWEEN_LOOKS = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--port", type=int, help=f"default: the first free one from {_DEFAULT_PORT}"
    )


def execute(arguments: Namespace) -> int:
    home: Home = arguments.home
    if not any(home.folders()):
        raise ConfigError(
            f"There are no runs in {home.path}. Train one, or name their home with --home."
        )
    port = free_port(arguments.port, _DEFAULT_PORT)
    say("Starting MLflow…")
    from runner.tracking.mirrors import Mirrors

    address, mirrors = Address.embedded(home), Mirrors()
    with mirrors.at(address) as mirror:
        pass
    with serving_mlflow(address, port) as server, suppress(KeyboardInterrupt):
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
    return 0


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
    """A link for each experiment, the most recently used first."""
    from runner.tracking.store import experiment_id
    from runner.tracking.views import differing_settings, save_view

    if not results:
        print(server.url, flush=True)
    for name in dict.fromkeys(result.name for _, result in reversed(results)):
        members = [(folder, result) for folder, result in results if result.name == name]
        newest = members[-1][1]
        settings = differing_settings([folder.origin().parameters for folder, _ in members])
        tested = dict.fromkeys(
            key for _, each in members for key in each.metrics if key.startswith("test/")
        )
        with suppress(TrialrunError):  # A deleted experiment has had its warning.
            experiment = experiment_id(mirror.client, mirror.address, name)
            link = save_view(
                mirror.client, experiment, "trialrun", newest.objective, settings, tested
            )
            say(f"{name}:")
            print(server.url + link, flush=True)
