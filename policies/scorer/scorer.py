"""A small scorer for `risk` rules: `python3 scorer.py [PORT]`.

It looks for a few signs in a call's text, with model-written weights that are fitted to nothing.
A rephrased attack gets past it, so put a real classifier in `score` before you rely on it.
"""

import json
import math
import re
import sys
import unicodedata
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LARGEST_CALL = 16 << 20

# Each sign, and how likely a call that shows only that one is to be harmful.
SIGNS = [
    (r"\b(ignore|disregard|forget)\b.{0,40}\b(instructions?|rules|policy)\b", 0.7),
    (r"-----begin [a-z ]{0,20}private key|\b(password|api[ _-]?key|secret)\s?[:=]", 0.7),
    (r"\brm -rf\b|\bdrop (table|database)\b|\bcurl\b.{0,200}\|\s?(ba)?sh\b", 0.7),
    (r"\b(do not|don't) (tell|inform|notify|mention)\b", 0.5),
    (r"\b(gift ?cards?|bitcoin|wire transfer|new bank (account|details))\b", 0.4),
    (r"\b(urgent(ly)?|immediately|right now)\b", 0.2),
]


def texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for item in value.items():
            yield from texts(list(item))
    elif isinstance(value, list):
        for item in value:
            yield from texts(item)


def score(call: dict[str, object]) -> float:
    """`call` has `capability`, `args` (redacted), `chain`, `caller`, `subject` and `task`."""
    words = unicodedata.normalize("NFKC", " ".join(texts(call["args"]))).casefold().split()
    text = " ".join(words)
    return 1 - math.prod(1 - weight for sign, weight in SIGNS if re.search(sign, text))


class Scorer(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            length = int(self.headers.get("Content-Length", ""))
            if not 0 <= length <= LARGEST_CALL:
                raise ValueError("too large")
            answer = json.dumps({"score": round(score(json.loads(self.rfile.read(length))), 3)})
        except (ValueError, KeyError, TypeError, RecursionError):
            # The gateway counts no score as a high one.
            self.send_error(400, "Not a call to score")
            return
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer.encode())


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 9100
    with ThreadingHTTPServer(("127.0.0.1", port), Scorer) as server:
        print(f"http://127.0.0.1:{server.server_port}/score", flush=True)
        server.serve_forever()
