"""The follower's own process: sync a folder every few seconds, and once more at the end."""

import gc
import json
import os
import queue
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.errors import TrialrunError
from runner.store.folder import SweepFolder, folder_at
from runner.tracking.address import Address
from runner.tracking.follower import NO_DATABASE_YET

_SECONDS_BETWEEN_SYNCS = 2
_LONGEST_WAIT_SECONDS = 15
# A run's syncs are spaced out so that they take about this share of a core from training.
_SHARE_OF_A_CORE = 0.02


def main() -> None:
    messages: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=[messages], daemon=True).start()
    gc.disable()  # Collecting during these imports takes a quarter of their time.
    from runner.tracking.mirror import Mirrors
    from runner.tracking.store import blank_database
    from runner.tracking.views import sweep_view

    if NO_DATABASE_YET in sys.argv:
        with suppress(Exception):  # It will come up again in the first sync, which reports it.
            blank_database()  # While TensorFlow is imported, and before anything may be written.
    gc.freeze()
    gc.enable()

    def heartbeat() -> None:
        if not messages.empty():  # Until then nobody reads, and the pipe would fill.
            _answer()

    mirrors, request = Mirrors(heartbeat), messages.get()
    folder, uri = folder_at(Path(request["folder"])), request["uri"]
    assert folder
    wait, revive = 0.0, True
    while not _is_told_to_finish(messages, wait):
        started = time.process_time()
        # The next pass repeats a failed one. After the first success, a deleted run stays deleted.
        revive &= bool(mirrors.sync(folder, uri, revive=revive))
        owed = (time.process_time() - started) / _SHARE_OF_A_CORE
        # A sweep's work would only pile up, and the first pass is the only slow one.
        is_paced = wait and not isinstance(folder, SweepFolder)
        wait = max(_SECONDS_BETWEEN_SYNCS, min(owed, _LONGEST_WAIT_SECONDS) if is_paced else 0)
    problem, view = mirrors.sync(folder, uri, revive=revive), None
    if isinstance(folder, SweepFolder) and not problem:
        with suppress(TrialrunError), mirrors.at(Address.of(folder, uri)) as mirror:
            view = sweep_view(mirror, folder)
    _answer(problem=problem, view=view)


def _answer(**message: str | None) -> None:
    print(json.dumps(message), flush=True)


def _listen(messages: queue.Queue[Any]) -> None:
    for line in sys.stdin:
        messages.put(json.loads(line))
    os._exit(0)  # The parent is gone, and its folder may soon be moved or resumed.


def _is_told_to_finish(messages: queue.Queue[Any], seconds: float) -> bool:
    try:
        messages.put(messages.get(timeout=seconds))
    except queue.Empty:
        return False
    return True
