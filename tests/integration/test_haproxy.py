"""The health checks of docker/haproxy.cfg, against mock replicas."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from benchmarks.replicas import find_free_ports, start_haproxy
from testing.server import ROOT, wait_until

HAPROXY = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")
pytestmark = pytest.mark.skipif(not HAPROXY, reason="needs HAProxy")


class MockReplica(ThreadingHTTPServer):
    """Holds each POST until `released` is set. `state` is ready, draining or frozen."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockHandler)
        self.state, self.check_count = "ready", 0
        self.received, self.released = threading.Event(), threading.Event()


class MockHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.check_count += 1
        if self.server.state == "frozen":
            self.server.released.wait()
        else:
            self.send_status(200 if self.server.state == "ready" else 503)

    def do_POST(self):
        self.server.received.set()
        self.server.released.wait()
        self.send_status(200)

    def send_status(self, status):
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def pending_request(tmp_path):
    """Yield the only live replica, the proxy's URL, and the future of a request that the replica holds."""
    config_path = tmp_path / "haproxy.cfg"
    config = (ROOT / "docker/haproxy.cfg").read_text()
    config_path.write_text(config.replace("inter 1s", "inter 100ms").replace("timeout check 5s", "timeout check 500ms"))
    with MockReplica() as replica, ThreadPoolExecutor() as thread_pool:
        thread_pool.submit(replica.serve_forever)
        ports = [*find_free_ports(2), replica.server_port]
        try:
            with start_haproxy(HAPROXY, config_path, ports, tmp_path / "haproxy.log") as url:
                future = thread_pool.submit(httpx.post, url, timeout=30, trust_env=False)
                wait_until(replica.received.is_set)
                yield replica, url, future
        finally:
            replica.released.set()
            replica.shutdown()


def test_frozen_replica_loses_its_connections(pending_request):
    replica, _, future = pending_request
    replica.state = "frozen"
    assert isinstance(future.exception(), httpx.RemoteProtocolError) or future.result().status_code in (502, 503)


def test_draining_replica_keeps_its_connections_and_gets_no_new_request(pending_request):
    replica, url, future = pending_request
    replica.state, replica.check_count = "draining", 0
    wait_until(lambda: replica.check_count > 5)
    assert httpx.post(url, timeout=30, trust_env=False).json()["error"]["code"] == "no_replica"
    replica.released.set()
    assert future.result().status_code == 200

    replica.state = "ready"
    wait_until(lambda: httpx.post(url, timeout=30, trust_env=False).is_success)
