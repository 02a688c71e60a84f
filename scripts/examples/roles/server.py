"""Scores guesses at a number over HTTP: GET /GUESS answers with a noisy reward."""

import argparse
import os
import random
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = 7.0
noise = random.Random(int(os.environ["NODELAUNCH_SEED"]))


class Rewards(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        reward = -((float(self.path[1:]) - SECRET) ** 2) + noise.gauss(0, 0.01)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(reward).encode())

    def log_message(self, format: str, *args: object) -> None:
        """Stay quiet."""


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, required=True)
port = parser.parse_args().port
print(f"serving on {os.uname().nodename}:{port}, GPU {os.environ['CUDA_VISIBLE_DEVICES']}")
ThreadingHTTPServer(("", port), Rewards).serve_forever()
