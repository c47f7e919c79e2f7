import glob
import multiprocessing.forkserver
import os
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from runner.utils.environment import prepare_environment
from tests.harness import ROOT, STORED, Project
from tests.servers import TrackingServer, unused_port  # noqa: F401 (Tests import it from here.)

prepare_environment()
for ambient in ("TRIALRUN_HOME", "MLFLOW_TRACKING_URI", "FORCE_COLOR"):
    os.environ.pop(ambient, None)
os.environ["no_proxy"] = "127.0.0.1,localhost"

# The same examples every time, so that a failure comes from a change of ours.
settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_warm_process(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    with chdir(ROOT):  # From anywhere else, it would silently fail to find what to preload.
        multiprocessing.forkserver.ensure_running()


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-all`")


def pytest_addoption(parser):
    parser.addoption(
        "--require-programs", action="store_true", help="fail, not skip, where a program is missing"
    )


@pytest.fixture(scope="session")
def program(request):
    def find(name):
        # Debian keeps PostgreSQL's programs, and ip, off an ordinary user's path.
        places = [os.environ["PATH"], "/usr/sbin", *glob.glob("/usr/lib/postgresql/*/bin")]
        if gcloud := shutil.which("gcloud"):
            places.append(f"{Path(gcloud).resolve().parents[1]}/platform/bigtable-emulator")
        if path := shutil.which(name, path=os.pathsep.join(places)):
            return path
        give_up = pytest.fail if request.config.getoption("--require-programs") else pytest.skip
        return give_up(f"{name} is missing here")

    return find


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.close()


@pytest.fixture
def old_home(project):
    """A project with a finished run, a paused run and a paused sweep that a release wrote."""
    shutil.copytree(STORED, project.home / "digits")
    return project


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("shared"))
    yield project
    project.close()


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from runner.store.home import Home
    from runner.tracking.address import Address
    from runner.tracking.store import connect

    address = Address.from_home(Home(tmp_path_factory.mktemp("store")))
    connect(address)
    return address.sqlite_file


@pytest.fixture
def tracked(project, empty_database):
    """A project whose MLflow database need not be created first, which takes seconds."""
    project.home.mkdir()
    shutil.copy(empty_database, project.home)
    return project


@pytest.fixture(scope="session")
def loopback_only(program):
    """The id of a process in a network namespace that has nothing but loopback.

    Ray looks towards a public address, and TensorFlow's workers listen on every interface.
    """
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = f"{program('ip')} link set lo up && echo ready && read -r never"
    command = [program("unshare"), *as_root, "--net", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            program("the right to make a network namespace")
        yield holder.pid


@pytest.fixture
def isolated(tracked, loopback_only):
    tracked.network = loopback_only
    return tracked


@pytest.fixture
def server(tmp_path_factory, empty_database):
    folder = tmp_path_factory.mktemp("server")
    server = TrackingServer(folder, f"sqlite:///{shutil.copy(empty_database, folder)}")
    server.start()
    yield server
    server.stop()


@pytest.fixture
def page(program):
    """Headless Chromium, which can reach nothing but loopback."""
    from playwright.sync_api import sync_playwright

    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"), args=[only_loopback]
        )
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        page.set_default_timeout(90_000)
        yield page
        browser.close()
