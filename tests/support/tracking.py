"""Invented records, their sync into MLflow, and a web server that stands in for a remote part of MLflow."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import latebloom as lb
from latebloom.storage.events import Environment, Evaluated, RecordedTask, SweepOpened, TrialSampled, TrialStarted
from latebloom.storage.journal import Journal
from latebloom.storage.state import read_state
from latebloom.storage.store import Store
from latebloom.tracking.location import locate_tracker


def sync_of(dir, uri=None):
    from latebloom.tracking.mlflow_sync import MlflowSync

    return MlflowSync(locate_tracker(Store(dir), uri))


def synced(dir, name="s", uri=None):
    """What `latebloom sync` does to MLflow."""
    sync = sync_of(dir, uri)
    sync.update(read_state(Store(dir), name), live=False)
    return sync


def evaluated(epoch, metrics):
    return Evaluated(trial="t0001", epoch=epoch, step=epoch, samples=epoch, seconds=0.1, metrics=metrics)


def invent(dir, name="s", params=None, metrics=({"val/loss": 1.0},), then=(), **keys):
    """A record of one trial that is still running, unless the events of `then` end it."""
    journal = Journal(Store(dir) / name)
    sweep = lb.Sweep(name=name, task="t.py:T", loop={"epochs": 5000}, **keys).recorded()
    journal.append(SweepOpened(id="abc", sweep=sweep, task=RecordedTask(), environment=Environment()))
    journal.append(TrialSampled(trial="t0001", point={}, params=params or {}, loop={}, origin="sampler", rerun_of=None))
    journal.append(TrialStarted(trial="t0001", until=5000))
    for event in [*(evaluated(epoch, values) for epoch, values in enumerate(metrics, 1)), *then]:
        journal.append(event)
    journal.close()
    return journal.state


@contextmanager
def web_server(answer):
    """Yields its address. `answer(method, path, body)` returns a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            status, body = answer(self.command, self.path, self.rfile.read(int(self.headers["Content-Length"] or 0)))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
