"""A real S3 server behind a proxy that fails on demand, all on loopback."""

import http.client
import http.server
import os
import socket
import struct
import threading
import time
import uuid
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from latebloom.errors import InputError
from latebloom.storage import outages
from latebloom.storage.events import Evaluated
from latebloom.storage.lease import Lease
from latebloom.storage.outages import StorageFailed, on_storage_wait
from latebloom.storage.state import read_state
from latebloom.storage.store import Store
from support.checks import table
from support.nodes import free_port
from support.searches import curve, search_locally, sweep_of
from support.tasks import Line, straight

pytestmark = [pytest.mark.slow, pytest.mark.faults, pytest.mark.timeout(300)]


class Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self):
        """As it was sent, with the framing of any chunks."""
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, size = b"", None
        while size != 0:
            line = self.rfile.readline()
            size = int(line, 16)
            body += line + self.rfile.read(size + 2)
        return body

    def relay(self):
        body = self.read_body()
        fault = self.server.fault()
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
            self.close_connection = True
        elif fault:
            status, code = fault
            content = f"<Error><Code>{code}</Code><Message>Not now.</Message></Error>".encode() if code else b""
            self.answer(status, [("Content-Length", len(content))], content)
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            self.answer(response.status, response.getheaders(), response.read())
            upstream.close()

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@pytest.fixture(scope="module")
def moto_port():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def proxy(moto_port, monkeypatch):
    import boto3

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay)
    server.upstream, server.fault = moto_port, lambda: None
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*", **keys}.items():
        monkeypatch.setenv(name, value)
    bucket = uuid.uuid4().hex
    boto3.client("s3", endpoint_url=f"http://127.0.0.1:{moto_port}").create_bucket(Bucket=bucket)
    server.dir = f"s3://{bucket}/runs"
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def clock(monkeypatch):
    """Each pause between attempts takes minutes, and no real time."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + 305)
    monkeypatch.setattr(outages, "time", clock)
    return clock


@contextmanager
def failing(proxy, fault, clock):
    mended_at = clock.now + 300
    proxy.fault = lambda: fault if clock.now < mended_at else None
    yield
    assert clock.now >= mended_at


@pytest.mark.parametrize("fault", [(503, "SlowDown"), (502, None), "reset"], ids=str)
def test_each_kind_of_request_outlasts_five_minutes_of_failures(proxy, clock, fault):
    store = Store(proxy.dir)
    with failing(proxy, fault, clock):
        store.write("a", b"content")
    with failing(proxy, fault, clock):
        assert store.read("a") == b"content"
    with failing(proxy, fault, clock):
        assert store.names() == ["a"]


def test_no_permission_no_bucket_and_no_server_are_refused_without_a_wait(proxy, clock, monkeypatch):
    def assert_refused(dir):
        with pytest.raises(InputError, match="cannot write in s3://"), Lease(Store(dir)):
            pass
        assert clock.now == 0

    assert_refused("s3://no-such-bucket/runs")
    proxy.fault = lambda: (403, "AccessDenied")
    assert_refused(proxy.dir)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    assert_refused("s3://no-server/runs")
    with on_storage_wait(lambda: clock.now), pytest.raises(StorageFailed):  # as in a worker that has just started
        Store("s3://no-server/runs").read("a")
    assert clock.now > 0


def test_a_search_on_s3_resumes_and_trains_through_an_outage(proxy, caplog, monkeypatch):
    monkeypatch.setattr(outages, "_last_notice", -1e9)
    monkeypatch.setattr(outages, "_BRIEF_SECONDS", 0.0)
    search = {"trials": 1, "scheduler": "none"}
    search_locally(proxy.dir, sweep_of(epochs=1, search=search))
    faults = [(503, "ServiceUnavailable"), "reset"]

    def begin_outages(run, messages):
        """One as the worker is about to read its checkpoint, and one as it is about to write the next."""
        if messages and (len(faults) == 2 or (faults and any(isinstance(each, Evaluated) for each in messages))):
            fault, mended_at = faults.pop(0), time.monotonic() + 4
            proxy.fault = lambda: fault if time.monotonic() < mended_at else None
        return messages

    run = search_locally(proxy.dir, sweep_of(epochs=3, search=search), intercept=begin_outages)
    assert run.error is None and not faults and "Waiting up to" in caplog.text
    [trial] = read_state(Store(proxy.dir), "s").trials.values()
    assert curve(trial) == straight(Line(), trial.params, epochs=3)
    assert [row["reason"] for row in table(proxy.dir, "s", "trials")] == ["max_epochs"]
