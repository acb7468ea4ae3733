"""Starts the hosts' processes, reserves their ports, reads their output and stops them.

`supervisor` holds one `Hosts` for a run. A host starts alone, from a template or from a warm interpreter, and always in
a session of its own.
"""

import contextlib
import dataclasses
import json
import logging
import os
import secrets
import selectors
import signal
import socket
import subprocess
from collections.abc import Iterable, Iterator, Sequence

from deskpod.launcher import capacity, sessions
from deskpod.launcher.fork_groups import FEWEST_SEEDS, groups_to_fork, may_share_imports
from deskpod.launcher.host_environment import host_environment, write_scontrol
from deskpod.launcher.job import Job
from deskpod.launcher.sandbox import dead_proxy, sandbox_for
from deskpod.launcher.warm_interpreters import WarmInterpreters
from deskpod.libraries import ray
from deskpod.record.cache_files import compiles_folder
from deskpod.record.layout import RecordFolder, ScratchFolder
from deskpod.standin.host_spec import (
    FORK_GROUP_VARIABLE,
    HASH_SEED_VARIABLE,
    LOOPBACK,
    SPEC_VARIABLE,
    ForkedHost,
    ForkGroup,
    HostSpec,
)
from deskpod.support import system
from deskpod.support.credentials import masked_command
from deskpod.support.errors import DeskpodError
from deskpod.support.fork_server import ForkReports

_CHUNK = 1 << 16

log = logging.getLogger(__name__)


class Hosts:
    """A context manager: when it exits, no process of the run is left."""

    def __init__(
        self, job: Job, folder: RecordFolder, scratch: ScratchFolder, warm: WarmInterpreters | None, has_user: bool
    ) -> None:
        self._job = job
        self._warm = warm
        self._has_user = has_user
        self._folder = folder
        self._scratch = scratch
        self._token = secrets.token_hex(16)
        self._children: list[subprocess.Popen[bytes]] = []  # templates, and the hosts in `_alone`
        self._alone: dict[int, subprocess.Popen[bytes]] = {}
        self._sessions: set[int] = set()
        self._pids: dict[int, int] = {}
        self._statuses: dict[int, int] = {}
        self._variables: dict[int, dict[str, str]] = {}
        self._hash_seeds: dict[int, str] = {}
        self._inlets: dict[int, list[int]] = {}  # a host's standard output and error, until it has started
        self.why_not_forked = ""
        self._running: set[int] = set()
        self._pipes = selectors.DefaultSelector()
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> "Hosts":
        with contextlib.ExitStack() as undo:
            undo.push(self)
            with self._starting():
                self._start()
            undo.pop_all()
        return self

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DeskpodError(f"cannot start {self._job.words[0]}: {error.strerror}") from None

    def _start(self) -> None:
        self._resources.enter_context(self._pipes)
        # In a session of its own, like each host: the terminal's Ctrl-C is for deskpod alone.
        guard = self._resources.enter_context(
            subprocess.Popen(
                sessions.guard_command(self._token, self._scratch.path, self._job.directories),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                bufsize=0,
                cwd="/",  # the job's folder may be gone by the time that the guard is needed
            )
        )
        self._guard = guard.stdin
        self._resources.callback(self._tell_guard, "done")
        self._resources.callback(self._close_inlets, self._running)
        job, coordinator_port = self._job, self._reserve_port()
        self._sandbox = self._resources.enter_context(sandbox_for(job, [self._folder.path, self._scratch.path]))
        is_open = job.dry_hosts and not job.options.allow_network and not self._sandbox.closes_ports
        proxy = dead_proxy(self._reserve_port()) if is_open else {}
        for rank in job.hosts:
            spec = HostSpec(
                rank,
                job.pod,
                str(self._folder.path),
                str(self._scratch.path),
                coordinator_port,
                self._reserve_port(),
                options=dataclasses.replace(job.options, env={}),  # the host has those, and they may be secrets
                is_command=job.form == "command",
                compares_state=job.options.numbers and (job.is_restart or job.restart_on is not None),
                dry_hosts=job.dry_hosts,
                cache=str(compiles_folder()) if job.options.cache else "",
                drills=job.drills,
                directory=str(job.directory(rank)) if job.directories else "",
                has_user=self._has_user,
                names_machines=job.pod.is_posed or job.options.scheduler == "kubernetes",
                is_restart=job.is_restart,
                is_for_a_plan=job.is_for_a_plan,
                may_drive_ray=not job.is_given_rank and not job.dry_hosts,
            )
            self._variables[rank] = host_environment(job, spec) | proxy | {sessions.RUN_VARIABLE: self._token}
            self._hash_seeds[rank] = spec.hash_seed
            self._running.add(rank)
            self._inlets[rank] = [self._pipe((rank, is_error)) for is_error in (False, True)]
        if job.options.scheduler == "slurm":
            write_scontrol(spec)
        self._publish_variables()
        if self._warm and may_share_imports(job) and not job.dry_hosts:  # a warm interpreter has no sandbox
            for rank in job.hosts:
                self._start_warm(self._warm, rank)
            return
        groups = groups_to_fork(job)
        if not groups and len(job.hosts) > FEWEST_SEEDS and may_share_imports(job) and not job.options.separate_dirs:
            self.why_not_forked = "the job's code uses sets or hashes, so each host gets a hash seed of its own"
        for group in groups:
            self._start_template(group)
        for rank in sorted(self._running.difference(*groups)):
            self._start_alone(rank)

    def _publish_variables(self) -> None:
        """Ray's driver starts a node for each machine, whose workers may become any host."""
        first, *_ = variables = self._variables.values()
        differing = {name for own in variables for name, value in own.items() if value != first[name]}
        listed = [{name: own[name] for name in differing | {SPEC_VARIABLE}} for own in variables]
        self._scratch.host_variables.write_text(json.dumps(listed))

    def _pipe(self, label: object) -> int:
        """Follows a new pipe, and gives the end to write to."""
        outlet, inlet = os.pipe()
        self._resources.callback(os.close, outlet)
        self._pipes.register(outlet, selectors.EVENT_READ, label)
        return inlet

    def _close_inlets(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            for inlet in self._inlets.pop(rank, ()):
                os.close(inlet)

    def _spawn(self, rank: int, variables: dict[str, str], inherited: Sequence[int] = ()) -> subprocess.Popen[bytes]:
        command = self._job.command_line(rank)
        process = self._sandbox.start(
            command,
            env={HASH_SEED_VARIABLE: self._hash_seeds[rank]} | self._variables[rank] | variables,
            cwd=self._job.directory(rank),
            stdin=subprocess.DEVNULL,
            stdout=self._inlets[rank][0],
            stderr=self._inlets[rank][1],
            pass_fds=inherited,
            start_new_session=True,
        )
        log.debug("started process %d for host %d: %s", process.pid, rank, masked_command(command))
        self._children.append(self._resources.enter_context(process))
        self._note_session(process.pid)
        return process

    def _note_session(self, pid: int) -> None:
        self._sessions.add(pid)
        self._tell_guard(str(pid))

    def _start_alone(self, rank: int) -> None:
        self._alone[rank] = self._spawn(rank, {})
        self._pids[rank] = self._alone[rank].pid
        self._close_inlets([rank])

    def _start_warm(self, warm: WarmInterpreters, rank: int) -> None:
        reports = self._pipe(ForkReports([rank]))
        try:
            warm.start(
                self._job, rank, self._variables[rank], self._scratch.fork_group(rank), [reports, *self._inlets[rank]]
            )
        finally:
            os.close(reports)

    def _start_template(self, ranks: list[int]) -> None:
        job, first = self._job, self._variables[ranks[0]]
        differing = {name for rank in ranks for name, value in self._variables[rank].items() if value != first[name]}
        members = [
            ForkedHost(
                rank,
                {name: self._variables[rank][name] for name in differing},
                [job.fill_in(word, rank) for word in job.words[1:]],
                self._inlets[rank],
            )
            for rank in ranks
        ]
        reports, file = self._pipe(ForkReports(ranks)), self._scratch.fork_group(ranks[0])
        try:
            file.write_text(ForkGroup(reports, members).to_json())
            pipes = [pipe for member in members for pipe in member.pipes]
            self._spawn(ranks[0], {FORK_GROUP_VARIABLE: str(file)}, [reports, *pipes])
        finally:
            os.close(reports)

    def _hear(self, template: ForkReports, chunk: bytes) -> None:
        unforked = []
        for what, rank, number in template.news(chunk):
            log.debug("host %d is %s (%d)", rank, what, number)
            if what == "started":
                self._pids[rank] = number
                self._note_session(number)
                self._close_inlets([rank])
            elif what == "exited":
                self._statuses[rank] = number
            else:
                unforked.append(rank)
        if unforked and self._running:
            if shortage := capacity.this_machine().shortage(len(unforked), self._job.pod.devices_per_host):
                raise DeskpodError(
                    f"hosts cannot be forked, since {template.why_not}. Starting {len(unforked)} of them {shortage}"
                )
            self.why_not_forked = template.why_not
            with self._starting():
                for rank in sorted(unforked):
                    self._start_alone(rank)

    def _reserve_port(self) -> int:
        """Bound and never listening: no other run is given this port, yet a host may bind it."""
        holder = self._resources.enter_context(socket.socket())
        try:
            holder.bind((LOOPBACK, 0))
        except OSError as error:
            raise DeskpodError(f"cannot use the loopback address {LOOPBACK}: {error.strerror}") from None
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        port: int = holder.getsockname()[1]
        if not system.offers("shared-port"):  # elsewhere a second bind would need SO_REUSEPORT on both sides
            holder.close()
        return port

    @property
    def any_running(self) -> bool:
        return bool(self._running)

    @property
    def all_are_silent(self) -> bool:
        return not self._pipes.get_map()

    def output(self, wait: float) -> Iterator[tuple[int, bool, bytes]]:
        """Gives each chunk of output, with its host and whether it is standard error. An empty one ends its stream."""
        for key, _ in self._pipes.select(wait):
            chunk = os.read(key.fd, _CHUNK)
            if not chunk:
                self._pipes.unregister(key.fileobj)
            if isinstance(key.data, ForkReports):
                self._hear(key.data, chunk)
            else:
                rank, is_error = key.data
                yield rank, is_error, chunk

    def newly_exited(self) -> list[tuple[int, int]]:
        self._statuses |= {rank: status for rank, host in self._alone.items() if (status := host.poll()) is not None}
        exited = [(rank, self._statuses[rank]) for rank in self._running if rank in self._statuses]
        self._running.difference_update(rank for rank, _ in exited)
        if any(rank == 0 for rank, _ in exited):
            ray.first_host_has_left(self._scratch)
        return exited

    def is_first_process(self, rank: int, pid: int) -> bool:
        return self._pids.get(rank) == pid

    def owns(self, pid: int) -> bool:
        """Whether a process is in one of this run's sessions."""
        return sessions.is_in(pid, self._sessions)

    def all_are_asleep(self) -> bool:
        return sessions.all_are_asleep(self._sessions)

    def none_is_at_work(self) -> bool:
        """As far as this system tells."""
        return not system.offers("proc") or self.all_are_asleep()

    def pid_of(self, rank: int) -> int:
        return self._pids[rank]

    def has_open(self, path: str) -> bool:
        return sessions.have_open(self._sessions, path)

    def send_signal(self, rank: int, number: int) -> None:
        """To every process of the host's."""
        with contextlib.suppress(OSError, KeyError):
            os.killpg(self._pids[rank], number)

    def stop(self) -> None:
        """Freezes all hosts before it kills any, so that none sees another die and complains of that."""
        for rank in self._running & self._pids.keys():
            with contextlib.suppress(OSError):
                os.killpg(self._pids[rank], signal.SIGSTOP)
        sessions.kill_all(self._token, self._sessions)
        for process in self._children:
            process.kill()
        self._close_inlets(self._running)
        self._running.clear()
        self._children.clear()

    def __exit__(self, *exception: object) -> None:
        with self._resources:
            if self._children:
                self.stop()

    def _tell_guard(self, word: str) -> None:
        assert self._guard is not None
        with contextlib.suppress(BrokenPipeError):
            self._guard.write(f"{word}\n".encode())
