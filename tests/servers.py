"""Real servers on loopback: MLflow, an S3-compatible store, and a proxy that misbehaves."""

import http.client
import os
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

from tests.harness import wait_for


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(self, folder, command, env=None, health="/"):
        self.folder, self.port = folder, unused_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self._command = [*command, "--host=127.0.0.1", f"--port={self.port}"]
        self._env, self._health = env or {}, health

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "server.log").open("a") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self.folder, env=os.environ | self._env, stdout=log, stderr=log
            )
        wait_for(self._answers, 400)

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "server.log").read_text()
        with suppress(OSError), urllib.request.urlopen(self.uri + self._health):
            return True
        return False

    def stop(self):
        if self._process.poll() is None:
            for process in [*psutil.Process(self._process.pid).children(True), self._process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()


class TrackingServer(Server):
    """A real `mlflow server` that proxies artifacts."""

    def __init__(self, folder, store, *flags, env=None, python=sys.executable):
        command = [python, "-m", "mlflow", "server", "--workers=1", f"--backend-store-uri={store}"]
        env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | (env or {})
        super().__init__(folder, [*command, *flags], env, "/health")

    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.uri)


class S3(Server):
    """Moto's server, with one bucket."""

    BUCKET = "s3://team"

    def __init__(self, folder):
        super().__init__(folder, [sys.executable, "-m", "moto.server"])
        self.env = {
            "MLFLOW_S3_ENDPOINT_URL": self.uri,
            "AWS_ENDPOINT_URL": self.uri,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "not-a-real-key",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        """What a client needs, so that it looks nowhere else for a store or for credentials."""

    def start(self):
        super().start()
        bucket = urllib.request.Request(self.BUCKET.replace("s3:/", self.uri), method="PUT")
        urllib.request.urlopen(bucket).close()


@contextmanager
def proxy(server, on_upload):
    """The URI of a proxy for a server. `on_upload(path, body)` returns the bytes to store.

    If those are not the whole body, the upload gets no answer, as if it had been cut off.
    """

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = passed = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.command == "PUT":
                passed = on_upload(self.path, body)
            headers = {"Content-Type": self.headers.get("Content-Type", "application/json")}
            connection = http.client.HTTPConnection("127.0.0.1", server.port)
            with suppress(ConnectionError):
                connection.request(self.command, self.path, passed, headers)
                content = (response := connection.getresponse()).read()
                if passed == body:
                    self.send_response_only(response.status)
                    self.send_header("Content-Length", len(content))
                    self.end_headers()
                    self.wfile.write(content)
            connection.close()

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward  # noqa: N815

    class Proxy(ThreadingHTTPServer):
        request_queue_size = 64

    with Proxy(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listening.server_port}"
        finally:
            listening.shutdown()
