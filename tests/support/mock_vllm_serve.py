"""Stands in for `vllm serve`. Where gdn-decode would load, it answers twice as fast.

tests/contract/test_reading.py has vLLM's real answer to `describe`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

FIELDS = ["temperature", "top_k", "max_tokens", "model"]

parser = argparse.ArgumentParser()
for name in ("model", "--host", "--port", "--notes", "--fault", "--uds", "--hf-token"):
    parser.add_argument(name)
parser.add_argument("--api-key", nargs="+")
counters = {"hits": 0, "queries": 0}


def describe(result, *command_line):
    found = {"flags": vars(parser.parse_args(command_line)), "model_type": "qwen3_5_text"}
    found |= {"vocabulary": 1000, "context": 4000, "completion_fields": [*FIELDS, "prompt"]}
    Path(result).write_text(json.dumps(found | {"chat_fields": [*FIELDS, "messages", "tools"]}))


def note(**what):
    # A file each, renamed when whole: threads write at once, and may be killed at any moment.
    draft = Path(flags.notes, f"{time.monotonic_ns():020}-{threading.get_native_id()}")
    draft.write_text(json.dumps(what | {"patched": patched}))
    draft.rename(draft.with_suffix(".json"))


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, status=200):
        keys = [f"Bearer {key}" for key in flags.api_key or ()]
        is_open = not keys or not self.path.startswith("/v1")
        self.send_response(status if is_open or self.headers["Authorization"] in keys else 401)
        self.end_headers()

    def do_GET(self):
        self.begin()
        metrics = (f'vllm:prefix_cache_{n}_total{{engine="0"}} {x}\n' for n, x in counters.items())
        models = json.dumps({"data": [{"id": "served name"}]})
        self.wfile.write(("".join(metrics) if self.path == "/metrics" else models).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        note(path=self.path, **body)
        if len(body.get("prompt", "")) > 2000:
            self.begin(400)
            self.wfile.write(b'{"error": {"message": "the prompt is too long"}}')
            return
        counters.update(hits=counters["hits"] + 3, queries=counters["queries"] + 4)
        self.begin()
        start = time.monotonic()
        for count in range(1, body["max_tokens"] + 1):
            time.sleep(max(start + count * (0.01 if patched else 0.02) - time.monotonic(), 0))
            if self.fails(count):
                return
            usage = None if flags.fault == "no usage" else {"completion_tokens": count}
            self.send({"choices": [{"index": 0, "text": "a", "token_ids": [7]}], "usage": usage})
        self.send({"choices": [], "usage": usage})
        self.wfile.write(b"data: [DONE]\n\n")

    def fails(self, count):
        is_due = count > 3 and counters["queries"] > 24  # past the warm-up
        if is_due and flags.fault in ("dies", "engine dies"):
            print(f"(Engine) ERROR out of memory, with {sys.argv}", flush=True)
            print("(Frontend) ERROR that follows from it", flush=True)
            if flags.fault == "dies":
                os._exit(1)
            self.send({"error": {"message": "the engine is dead", "code": 500}})
        if is_due and flags.fault == "freezes":
            os.kill(os.getpid(), signal.SIGSTOP)
        if flags.fault == "stutters" and count == 4:
            time.sleep(0.7)
        return is_due and flags.fault == "engine dies"

    def send(self, event):
        self.wfile.write(b"data: %s\n\n" % json.dumps(event).encode())


class Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        pass  # a user who hangs up


if __name__ == "__main__":
    flags = parser.parse_args(sys.argv[2:])
    patched = os.environ["GDN_DECODE_DISABLE"] == "0" and bool(find_spec("_gdn_decode_vllm"))
    deaf = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
    note(attention=os.environ.get("GDN_DECODE_ATTENTION"), arguments=sys.argv)
    note(pids=[os.getpid(), subprocess.Popen([sys.executable, "-S", "-c", deaf]).pid])
    if flags.fault == "no start":
        sys.exit(" ERROR no such model")
    if flags.fault == "never up":
        time.sleep(600)
    if patched and flags.fault != "stays stock":
        print("INFO gdn-decode 0 in a mock replaced: everything", flush=True)
    Server((flags.host, int(flags.port)), Handler).serve_forever()
