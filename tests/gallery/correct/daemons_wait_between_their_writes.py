import queue
import threading
import time
from pathlib import Path

from prelude import rank

lines, written = queue.SimpleQueue(), threading.Event()


def write_heartbeat():
    Path(f"alive-{rank}").write_text("yes")
    written.set()
    time.sleep(600)


def write_line():
    line = lines.get()
    Path(f"log-{rank}").write_text(line)


def serve(work):
    while True:
        work()


for work in (write_line, write_heartbeat):
    threading.Thread(target=serve, args=(work,), daemon=True).start()
written.wait()
time.sleep(0.1)
