"""The real UI in a real browser, since the links rely on MLflow's internals."""

import signal
import socket

import psutil
import pytest

from tests.conftest import unused_port
from tests.harness import TINY, wait_for

pytestmark = pytest.mark.slow


def test_the_link_opens_a_table_and_a_run_draws_its_curves(tracked, page):
    runs = [tracked.train(*TINY, f"optimizer.lr={lr}") for lr in (0.0123, 0.0000456)]
    running = tracked.start("ui", "--port", unused_port())
    page.goto(running.until(lambda: running.read("out").strip()))

    # A run's model has the same name.
    links = [page.locator("a[href*='/runs/']", has_text=run.id) for run in runs]
    links[0].wait_for()
    page.wait_for_url(lambda url: "orderByKey" in url)
    page.reload()  # This loses the columns, and the menu of views brings them back.
    page.get_by_role("button", name="trialrun").click()
    page.get_by_role("menuitem").filter(has_text="trialrun").click()
    page.get_by_text("Override saved view").click()
    page.wait_for_url(lambda url: "viewStateShareKey" not in url)
    page.reload()
    for cell in ("optimizer.lr", "best/val/loss", "0.0123"):
        page.get_by_text(cell, exact=True).first.wait_for()
    heights = [link.bounding_box()["y"] for link in links]
    assert heights[0] < heights[1]

    links[0].click()
    page.get_by_role("tab", name="Model metrics").click()
    page.locator(".js-plotly-plot .scatterlayer path.js-line").first.wait_for(state="attached")

    servers = psutil.Process(running.pid).children(recursive=True)
    listening = [
        each.laddr.ip
        for server in servers
        for each in server.net_connections()
        if each.status == "LISTEN"
    ]
    assert set(listening) == {"127.0.0.1"}
    assert running.signal(signal.SIGINT).code == 0
    wait_for(
        lambda: not any(server.is_running() and server.status() != "zombie" for server in servers)
    )


def test_a_port_in_use_is_named(tracked):
    tracked.train(*TINY)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in tracked("ui", "--port", taken.getsockname()[1], code=2).err
