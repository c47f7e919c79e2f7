import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.drill.machines import servers
from tests.servers import unused_port


@pytest.fixture(scope="module")
def postgres(program):
    user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    initdb, pg_ctl, port = program("initdb"), program("pg_ctl"), unused_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def call(*command):
            subprocess.run(
                [*command, "-D", "data"],
                cwd=folder,
                user=user,
                check=True,
                stdout=subprocess.DEVNULL,
            )

        Path(folder, "password").write_text("s3cr3t-word")
        call(initdb, "--auth=scram-sha-256", "--pwfile=password", "--username=team", "--no-sync")
        call(pg_ctl, "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F")
        yield f"postgresql+psycopg2://team:s3cr3t-word@127.0.0.1:{port}/postgres"
        call(pg_ctl, "stop", "-m", "immediate")


@pytest.fixture(scope="session")
def team(tmp_path_factory):
    """A tracking server that keeps its artifacts in S3, with the environment as `env`."""
    with servers(tmp_path_factory.mktemp("team")) as (server, env):
        server.env = env
        yield server
