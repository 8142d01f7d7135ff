"""Stands in for `vllm serve`. Where gdn-decode would load, it answers twice as fast."""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

parser = argparse.ArgumentParser()
for name in ("command", "model", "--host", "--port", "--notes", "--api-key", "--fault"):
    parser.add_argument(name)
flags = parser.parse_args()
patched = os.environ["GDN_DECODE_DISABLE"] == "0" and bool(find_spec("_gdn_decode_vllm"))


def note(**what):
    # A file each, renamed when whole: threads write at once, and may be killed at any moment.
    draft = Path(flags.notes, f"{time.monotonic_ns():020}-{threading.get_native_id()}")
    draft.write_text(json.dumps(what | {"patched": patched}))
    draft.rename(draft.with_suffix(".json"))


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, status=200):
        allowed = not flags.api_key or self.headers["Authorization"] == f"Bearer {flags.api_key}"
        self.send_response(status if allowed else 401)
        self.end_headers()

    def do_GET(self):
        self.begin()
        self.wfile.write(json.dumps({"data": [{"id": "served name"}]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        note(path=self.path, **body)
        if len(body.get("prompt", "")) > 2000:
            self.begin(400)
            self.wfile.write(b"the prompt is too long")
            return
        self.begin()
        start = time.monotonic()
        for count in range(1, body["max_tokens"] + 1):
            time.sleep(max(start + count * (0.01 if patched else 0.02) - time.monotonic(), 0))
            if flags.fault == "dies" and count > 3:
                print(" ERROR out of memory", flush=True)
                os._exit(1)
            self.send_event(b'{"usage": {"completion_tokens": %d}}' % count)
        self.send_event(b"[DONE]")

    def send_event(self, data):
        event = b"data: %s\n\n" % data
        self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))


class Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        pass  # a user who hangs up


deaf = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
note(attention=os.environ.get("GDN_DECODE_ATTENTION"))
note(pids=[os.getpid(), subprocess.Popen([sys.executable, "-c", deaf]).pid])
if flags.fault == "no start":
    sys.exit(" ERROR no such model")
if patched and flags.fault != "stays stock":
    print("INFO gdn-decode 0 in a mock replaced: everything", flush=True)
Server((flags.host, int(flags.port)), Handler).serve_forever()
