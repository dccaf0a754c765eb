"""A realistic guest: CPython itself, by componentize-py."""

import os
import socket
import time
from pathlib import Path

from componentize_py_types import Err
from wit_world.imports import http

ticks = []


class Counting:
    def tick(self):
        ticks.append(1)
        return len(ticks)


class WitWorld:
    def mirror(self, thing):
        print("stdout must not disturb the worker")
        return thing

    def parse(self, text):
        if not text.isdigit():
            raise Err(f"{text} is no number")
        return text

    def nap(self, seconds):
        time.sleep(seconds)

    def spin(self):
        while True:
            pass

    def hog(self, megabytes):
        return len(bytearray(megabytes << 20)) >> 20

    def crash(self):
        raise RuntimeError(f"broken with {os.environ.get('CREDENTIAL')}")

    def environment(self):
        return list(os.environ.items())

    def load(self, path):
        return Path(path).read_text()

    def save(self, path, text):
        Path(path).write_text(text)

    def fetch(self, url):
        response = http.send("POST", url, [("x-word", "hello")], "ping")
        return f"{response.status} {response.body}"

    def dial(self, port):
        socket.socket().connect(("127.0.0.1", port))
