"""Looks for wrong numbers, under `--numbers`.

While the job runs, each host only reads its launches' inputs and results, and spools what it saw (`capture`). Once all
have finished, the first host puts the arrays together (`spool`), replays a few launches and follows the state from
launch to launch (`judge`). It records what it finds, and the checks put that into words.
"""

import os

from deskpod.record.recorder import Recorder
from deskpod.standin.host_spec import own_spec
from deskpod.support.unnoticed import time


class Numbers:
    def __init__(self, recorder: Recorder) -> None:
        from deskpod.numbers.capture import Capture

        self._recorder, self._capture = recorder, Capture(recorder)
        self._capture.install()

    def conclude(self) -> None:
        """Call it once this host has finished. The others wait here, since JAX's shutdown would not wait as long."""
        spec = own_spec()
        if not self._capture.has_started:  # as a parent whose child is the host
            return
        from deskpod.numbers.capture import WHAT

        self._capture.close()
        if spec.rank == 0:
            for host in range(1, spec.pod.hosts):
                _wait_for(host)
            from deskpod.numbers.judge import judge

            self._recorder.guarded(judge, WHAT, was_asked_for=True)(self._capture.traces, self._recorder)
        spec.scratch.spool_busy(spec.rank).unlink(missing_ok=True)
        _wait_for(0)
        self._capture.release()


def _wait_for(host: int) -> None:
    """Or until that host is gone."""
    scratch = own_spec().scratch
    while scratch.spool_busy(host).exists():
        try:
            os.kill(int(scratch.spool_owner(host).read_text()), 0)
        except (OSError, ValueError):
            return
        time.sleep(0.02)
