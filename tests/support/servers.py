"""Servers on loopback that last for one test."""

import json
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(app):
    """An ASGI app. Yields its server, which has a `url`."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, port=free_port(), log_level="critical"))
    server.url = f"http://127.0.0.1:{server.config.port}"
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    wait_until(lambda: server.started)
    try:
        yield server
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def mock(respond):
    """`respond(request, body)` gives a status, bytes or JSON data, and perhaps headers. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            status, content, *headers = respond(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            with suppress(OSError):  # the client may have given up
                self.send_response(status)
                for header in {
                    "Content-Type": "application/json",
                    "Content-Length": len(data),
                    **dict(*headers),
                }.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(data * (self.command != "HEAD"))

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
