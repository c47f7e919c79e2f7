"""The process behind `train.export_to`: the `export` command, with a call's objects on stdin."""

import sys
from pathlib import Path

from runner import cli
from runner.store.folder import Folder
from runner.usercode import from_python, user_code
from runner.utils.environment import prepare_environment
from runner.utils.exits import exiting
from runner.utils.importing import import_tensorflow
from runner.utils.terminal import capture_noise


def main() -> None:
    if objects := sys.stdin.buffer.read():
        prepare_environment()
        with exiting(), capture_noise(), user_code.importable(Folder(Path(sys.argv[2])).code):
            import_tensorflow()
            from_python.receive(objects)
            from_python.unpack()
    cli.main()
