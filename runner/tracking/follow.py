"""The follower's own process: sync a folder every few seconds, and once more at the end.

Before that, it answers its parent's questions about runs on a server. See `follower.py`.
"""

import gc
import json
import os
import queue
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

from runner.tracking.follower import NO_DATABASE_YET


def main() -> None:
    # A machine that shuts down signals every process, and the last checkpoint is still to be sent.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    messages: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=[messages], daemon=True).start()
    gc.disable()  # Collecting during these imports takes a quarter of their time.
    from runner.tracking.service import Service
    from runner.tracking.store import blank_database

    if NO_DATABASE_YET in sys.argv:
        with suppress(Exception):  # It will come up again in the first sync, which reports it.
            blank_database()  # While TensorFlow is imported, and before anything may be written.
    gc.freeze()
    gc.enable()
    Service(messages).serve()


def _listen(messages: queue.Queue[Any]) -> None:
    for line in sys.stdin:
        messages.put(json.loads(line))
    os._exit(0)  # The parent is gone, and its folder may soon be moved or resumed.
