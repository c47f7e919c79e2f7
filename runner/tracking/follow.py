"""The follower's own process: sync a folder every few seconds, and once more at the end."""

import json
import os
import queue
import sys
import threading
import time
from pathlib import Path
from typing import Any

from runner.record.folder import Folder

_SECONDS_BETWEEN_SYNCS = 2
_LONGEST_WAIT_SECONDS = 15
# Syncs are spaced out so that they take about this share of a core from training.
_SHARE_OF_A_CORE = 0.02


def main() -> None:
    messages: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=[messages], daemon=True).start()
    from runner.tracking.mirrors import Mirrors  # Slow, so the parent is being watched already.

    mirrors, request = Mirrors(), messages.get()
    folder, uri = Folder(Path(request["folder"])), request["uri"]
    mirrors.sync(folder, uri)  # A pass that fails is simply made good by the next.
    wait: float = _SECONDS_BETWEEN_SYNCS
    while not _is_told_to_finish(messages, wait):
        started = time.process_time()
        mirrors.sync(folder, uri)
        owed = (time.process_time() - started) / _SHARE_OF_A_CORE
        wait = min(max(_SECONDS_BETWEEN_SYNCS, owed), _LONGEST_WAIT_SECONDS)
    print(json.dumps({"problem": mirrors.sync(folder, uri)}), flush=True)


def _listen(messages: queue.Queue[Any]) -> None:
    for line in sys.stdin:
        messages.put(json.loads(line))
    os._exit(0)  # The parent is gone, and its folder may soon be moved or resumed.


def _is_told_to_finish(messages: queue.Queue[Any], seconds: float) -> bool:
    try:
        messages.get(timeout=seconds)
    except queue.Empty:
        return False
    return True
