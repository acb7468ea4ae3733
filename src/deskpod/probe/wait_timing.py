"""Times the main thread's waits, in a watched host, for `slow-host` and `stall`.

These are durations, so hosts can be compared whatever their clocks say.
"""

import threading
from collections import Counter

from deskpod.record.events import NO_STACK, Blocked, Paced, Unblocked
from deskpod.record.recorder import Recorder
from deskpod.support import other_threads
from deskpod.support.unnoticed import time

_LONG_WAIT = 1.0
_FEWEST_LAUNCHES = 5
_SHORTEST_WINDOW, _LONGEST_WINDOW = 1.0, 30.0


class WaitTimer:
    """Writes `Paced` for each window of launches, and `Blocked` for a wait that lasts."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._main = threading.main_thread().ident or 0
        self._depth = 0
        self._launch: int | None = None  # the stack of the launch under way
        self._since: float | None = None
        self._is_told = False
        self._telling = threading.RLock()
        self._began = self._window_began = self._window_ends = 0.0
        self._launches, self._waited = 0, 0.0
        self._seen_at: Counter[int] = Counter()

    def note(self, begins: bool) -> None:
        if threading.get_ident() == self._main:
            self._depth = max(0, self._depth + (1 if begins else -1))
            self._update()

    def launching(self, stack: int) -> None:
        if threading.get_ident() != self._main:
            return
        if self._launch is not None:  # the last one raised
            self._launch = None
            self._update()
        now = time.monotonic()
        if now >= self._window_ends:
            self._close_window(now)
        self._launches += 1
        self._launch = stack
        if self._since is None:
            self._since = now

    def launched(self) -> None:
        if threading.get_ident() == self._main:
            self._launch = None
            self._update()

    def _update(self) -> None:
        is_waiting = self._depth or self._launch is not None
        if is_waiting and self._since is None:
            self._since = time.monotonic()
        elif not is_waiting and self._since is not None:
            with self._telling:
                self._waited += time.monotonic() - max(self._since, self._window_began)
                self._since = None
                if self._is_told:
                    self._is_told = False
                    self._recorder.write(Unblocked())

    def _close_window(self, now: float) -> None:
        self._began = self._began or now
        if self._window_began:
            if self._launches < _FEWEST_LAUNCHES:
                return
            seconds = now - self._window_began
            waited = self._waited + (now - max(self._since, self._window_began) if self._since else 0)
            seen = dict(self._seen_at)
            stack = max(seen, key=seen.__getitem__, default=NO_STACK)
            self._recorder.write(Paced(self._launches, round(seconds, 4), round(seconds - waited, 4), stack))
        self._window_began, self._launches, self._waited, self._seen_at = now, 0, 0.0, Counter()
        # Short at first, for a quick answer, and then long, for a small record.
        self._window_ends = now + min(max(_SHORTEST_WINDOW, (now - self._began) / 20), _LONGEST_WINDOW)

    def look(self) -> None:
        """Notes where the main thread is. A background thread calls this five times a second."""
        since, launch = self._since, self._launch
        if (self._is_told and self._depth) or (since is not None and time.monotonic() - since < _LONG_WAIT):
            return
        if (frame := other_threads.innermost_frame(self._main)) is None:
            return
        stack = self._recorder.stack(frame)
        del frame
        if since is None:
            self._seen_at[stack] += 1
        elif self._depth or (launch is not None and self._recorder.calls_of(stack) == self._recorder.calls_of(launch)):
            with self._telling:
                if self._since == since and not self._is_told:
                    self._is_told = True
                    self._recorder.write(Blocked(stack))
        else:  # the launch has raised, which no hook hears
            with self._telling:
                if self._since == since:
                    self._launch = None
                    self._update()
