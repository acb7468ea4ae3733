"""Finds all the processes of a run, to say whether they are at work, and to end them.

`processes` calls `kill_all` when a run is over. It also starts a small guard process, which does the same, and
removes the temporary folders, once its standard input closes. That happens however deskpod ends, SIGKILL included.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil

from deskpod.support import system
from deskpod.support.import_isolation import helper_command

AT_WORK = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)  # the first includes waiting for a core

RUN_VARIABLE = "DESKPOD_RUN"  # marks a run's processes, even those that have left its sessions and their parents
_ROUNDS = 20


def is_in(pid: int, sessions: set[int]) -> bool:
    with contextlib.suppress(OSError):
        return os.getsid(pid) in sessions
    return False


def all_are_asleep(sessions: set[int]) -> bool:
    """Whether it is sure that no thread in these sessions is at work just now."""
    if not system.offers("proc"):  # elsewhere a thread's id is no pid
        return False
    try:
        threads = (each.id for pid in psutil.pids() if is_in(pid, sessions) for each in psutil.Process(pid).threads())
        return all(psutil.Process(thread).status() not in AT_WORK for thread in threads)
    except psutil.Error:  # one has just ended
        return False


def have_open(sessions: set[int], path: str) -> bool:
    for pid in (pid for pid in psutil.pids() if is_in(pid, sessions)):
        with contextlib.suppress(psutil.Error):
            if any(file.path == path for file in psutil.Process(pid).open_files()):
                return True
    return False


def _members(token: str, sessions: set[int]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            is_ours = os.getsid(process.pid) in sessions or process.environ().get(RUN_VARIABLE) == token
            if is_ours and process not in found and process.status() != psutil.STATUS_ZOMBIE:
                found |= {process, *process.children(recursive=True)}
    return found


def kill_all(token: str, sessions: set[int]) -> None:
    """JAX catches SIGTERM and goes on, and a host that sees host 0 die logs nonsense: freeze all, then kill all."""
    for _ in range(_ROUNDS):
        members = _members(token, sessions)
        if not members:
            return
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            for process in members:
                with contextlib.suppress(Exception):  # it has gone, or is no longer ours to signal
                    process.send_signal(signal_number)
        time.sleep(0.01)


def guard_command(token: str, scratch: Path, directories: Path | None) -> list[str]:
    """The launcher writes each session's id to the guard's standard input, and "done" once it has cleaned up.

    A shell does the waiting, since Python is hardly ever needed and would slow the hosts' start.
    """
    wait = 'while read -r word; do [ "$word" = done ] && exit; set -- "$@" "$word"; done; exec "$@"'
    arguments = [token, str(scratch), str(directories or "")]
    return ["/bin/sh", "-c", wait, "deskpod-guard", *helper_command(sys.executable, __name__), *arguments]


def main(token: str, scratch: str, directories: str, *sessions: str) -> None:
    kill_all(token, set(map(int, sessions)))
    for folder in filter(None, [scratch, directories]):
        shutil.rmtree(folder, ignore_errors=True)
