"""Stops JAX's time-outs while some host is in the debugger.

The coordination service's own clock cannot be stopped. So hosts first gather through a file, by a clock without the
pauses, and then enter the real barrier together.
"""

import contextlib
import os
from collections.abc import Sequence

from deskpod.jaxapi.intercept import cluster
from deskpod.record.digests import digest
from deskpod.record.layout import open_private
from deskpod.record.recorder import Recorder
from deskpod.standin.host_spec import own_spec
from deskpod.support.unnoticed import open_file, time


def stop_time_in_debugger(recorder: Recorder) -> None:
    def gather(name: str, hosts: Sequence[int] | None, seconds: float, gives_up: bool) -> bool:
        spec = own_spec()
        members = list(hosts or range(spec.pod.hosts))
        if not recorder.active or spec.rank not in members or not all(0 <= host < spec.pod.hosts for host in members):
            return True  # the service says what is wrong
        path = spec.scratch.gathering(digest(name.encode(errors="replace")))
        with open_file(path, "r+b", buffering=0, opener=open_private) as marks:
            os.pwrite(marks.fileno(), b"\1", spec.rank)
            began = job_time()
            while True:
                present = os.pread(marks.fileno(), spec.pod.hosts, 0).ljust(spec.pod.hosts, b"\0")
                if all(present[host] for host in members):
                    path.unlink(missing_ok=True)
                    return True
                if (waited := job_time() - began) > seconds:
                    os.pwrite(marks.fileno(), b"\0" if gives_up else b"\1", spec.rank)
                    return False
                time.sleep(min(0.02, 0.0005 + abs(waited) / 10))

    cluster.measure_with(job_time, gather)


def job_time() -> float:
    """The launcher's file holds the seconds of past pauses, and the start of one that goes on."""
    now = time.time()
    with contextlib.suppress(FileNotFoundError):
        past, since = map(float, own_spec().scratch.pauses.read_text().split())
        return min(now, since) - past
    return now
