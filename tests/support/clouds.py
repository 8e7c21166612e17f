"""A mock of the clouds' metadata services on loopback, as strict about requests as their documents say."""

import contextlib
import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Cloud:
    def __init__(self):
        self.url = None
        self.preempted = False
        self.failing = False
        self.token = secrets.token_hex(8)
        self.answered = 0  # Well-formed questions about the notice.

    def answer(self, method, path, headers):
        if self.failing:
            return 429, ""
        if (method, path) == ("PUT", "/latest/api/token"):
            return (200, self.token) if headers["X-aws-ec2-metadata-token-ttl-seconds"] else (400, "")
        if method != "GET":
            return 405, ""
        if path == "/latest/meta-data/spot/instance-action":
            if headers["X-aws-ec2-metadata-token"] != self.token:
                return 401, ""
            self.answered += 1
            return (200, '{"action": "terminate", "time": "2030-01-01T00:02:00Z"}') if self.preempted else (404, "")
        if path == "/computeMetadata/v1/instance/preempted" and headers["Metadata-Flavor"] == "Google":
            self.answered += 1
            return 200, str(self.preempted).upper()
        if path.startswith("/metadata/instance/compute/name?api-version=") and headers["Metadata"] == "true":
            return 200, "pool_1"
        if path == "/metadata/scheduledevents?api-version=2020-07-01" and headers["Metadata"] == "true":
            self.answered += 1
            events = [("Preempt", "pool_12"), ("Freeze", "pool_1")] + [("Preempt", "pool_1")] * self.preempted
            listed = [{"EventType": kind, "Resources": [name], "EventStatus": "Scheduled"} for kind, name in events]
            return 200, json.dumps({"DocumentIncarnation": len(events), "Events": listed})
        return 400, ""


@contextlib.contextmanager
def cloud():
    state = Cloud()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, text = state.answer(self.command, self.path, self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        do_PUT = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()
