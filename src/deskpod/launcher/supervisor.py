"""The launcher's main loop: it follows a run's record as it grows, and stops the job once a check is sure.

`runs` makes one `Supervisor` for each run. The loop also shows the hosts' output, and serves the debugger, the drills
and the pod's compiler.
"""

import contextlib
import dataclasses
import logging
import os
import signal
import time
from collections.abc import Iterator

from deskpod.analysis import waits
from deskpod.findings import Report
from deskpod.launcher import capacity
from deskpod.launcher.compile_service import CompileService
from deskpod.launcher.debugger_terminal import DebuggerTerminal
from deskpod.launcher.fault_injection import FaultInjector
from deskpod.launcher.host_environment import RANK_VARIABLES
from deskpod.launcher.interruptions import Interruptions
from deskpod.launcher.job import Job
from deskpod.launcher.output import Output
from deskpod.launcher.processes import Hosts
from deskpod.launcher.shutdowns import Shutdowns
from deskpod.launcher.warm_interpreters import WarmInterpreters
from deskpod.record.events import Event, Exited, HandlersDone, Intervened, NotChecked, PodCompileAsked, Raised
from deskpod.record.layout import RecordFolder, ScratchFolder, write_whole
from deskpod.record.manifest import Ending, Manifest, as_json, write_manifest
from deskpod.record.reader import RecordReader
from deskpod.record.recorder import CANNOT_RECORD
from deskpod.record.writer import EventWriter
from deskpod.support.credentials import masked_command
from deskpod.support.errors import DeskpodError
from deskpod.support.hostsets import name_hosts
from deskpod.views.live import TerminalView

_POLL_SECONDS = 0.05
_VIEW_SECONDS = 0.25
_GRACE_SECONDS = 0.6  # for the other hosts to reach the same place, so that the finding can group them all
_LOOKS_FOR_SLEEP = 2  # in a row, which end the grace early
_SECONDS_FOR_A_CAUSE = 2.0
_SECONDS_FOR_A_LINE = 0.2
_DRAIN_ROUNDS = 64

log = logging.getLogger(__name__)


class Supervisor:
    """Runs a job once, in one record."""

    def __init__(
        self,
        job: Job,
        folder: RecordFolder,
        name: str,
        scratch: ScratchFolder,
        view: TerminalView,
        warm: WarmInterpreters | None,
    ) -> None:
        """`name` is that of the record, for the report."""
        self._name = name
        self._job, self._folder, self._scratch, self._view = job, folder, scratch, view
        options = job.options
        self._manifest = Manifest(
            masked_command(job.as_typed()),
            os.getcwd(),
            job.pod,
            began=time.time(),
            timeout=options.timeout,
            ignore=options.ignore,
            strict=options.strict,
            compile=options.compile,
            numbers=options.numbers,
            dry_hosts=job.dry_hosts,
            until=options.until or "",
            drills=job.drills,
            restarts=job.restart_on is not None,
            is_restart=job.is_restart,
            directories=str(job.directories or ""),
            preempts_all=options.scheduler == "slurm",
            seed=options.seed,
            flags=masked_command(job.flags()),
            rank_names=[*RANK_VARIABLES, *job.rank_names],
        )
        write_manifest(folder, self._manifest)
        for host in job.hosts:
            EventWriter(folder, host).close()
        self._reader = RecordReader(folder, job.hosts, trims=True)
        self._output = Output(folder, job.hosts, job.shown_hosts, job.secrets)
        self._compiler = CompileService(folder, scratch, job.options.cache, tries_fixes=not job.is_for_a_plan)
        self._hosts = Hosts(job, folder, scratch, warm, job.options.pdb or view.has_user())
        self._injector = FaultInjector(self._manifest, scratch, self._hosts)
        self._shutdowns = Shutdowns()
        self._fault_since: float | None = None
        self._looks_asleep = 0
        self._earlier_kills = capacity.kills_for_memory()

    def run(self) -> Report:
        self._view.starting(len(self._job.hosts))
        with (
            Interruptions() as interruptions,
            DebuggerTerminal(self._manifest, self._scratch, self._view, interruptions, self._catch_up) as debugger,
            self._compiler,
            self._hosts as hosts,
        ):
            from deskpod.reporting.checker import Checker  # the checks load while the hosts start

            self._checker = Checker(self._manifest, self._reader.blob, self._name)
            self._checker.use_trails(self._scratch, self._job.secrets)
            self._checker.run.first_run = self._job.first_run
            if self._job.dry_hosts:
                self._view.notice(
                    f"dry run as {name_hosts(self._job.dry_hosts)} of {self._job.pod.hosts}. Programs are compiled and "
                    "not run, so the values that the job prints are not real. Nothing is written to your files."
                )
            self._manifest.ending = self._follow(hosts, interruptions, debugger)
            if self._manifest.ending == "fault" and self._job.options.pdb:
                self._examine_cause(debugger)
            self._manifest.ended = time.time()
            log.debug("stopping the hosts: the run is %r", self._manifest.ending)
            hosts.stop()
            self._compiler.close()
            self._drain(hosts)
            if hosts.why_not_forked:
                self._record(self._job.hosts[0], Intervened(f"hosts are not forked: {hosts.why_not_forked}"))
            self._read_events()
            self._manifest.sizes = self._reader.sizes()
            write_manifest(self._folder, self._manifest)
        self._show_output(flush=True)
        for lines in self._output.last_errors.values():
            if complaint := next((line for line in lines if line.startswith(CANNOT_RECORD)), None):
                raise DeskpodError(complaint)
        ending = self._manifest.ending  # the report takes it away from a record that is not whole
        report = self._checker.report(self._reader.flaws(self._manifest.sizes))
        if self._manifest.causes:
            write_manifest(self._folder, dataclasses.replace(self._manifest, ending=ending))
        if self._reader.is_trimmed:
            write_whole(self._folder.verdict, as_json(report))
        return report

    def _follow(self, hosts: Hosts, interruptions: Interruptions, debugger: DebuggerTerminal) -> Ending:
        """Polls the hosts and their record until the run is over, and says how it ended."""
        last_view = time.monotonic()
        while True:
            until = time.monotonic() + _POLL_SECONDS
            while (left := until - time.monotonic()) > 0:
                self._take_output(hosts, left)
                if hosts.all_are_silent:  # they are about to exit
                    time.sleep(0.002)
                    break
            if exited := hosts.newly_exited():
                self._drain(hosts)
                self._read_events()
                for host, status in exited:
                    log.debug("host %d has exited with status %d", host, status)
                    exit = Exited(status, list(self._output.last_errors[host]) if status else [])
                    exit.for_memory = status == -signal.SIGKILL and capacity.kills_for_memory() > self._earlier_kills
                    for event in self._shutdowns.exit_events(hosts, host, exit):
                        self._record(host, event)
            self._read_events()
            self._compiler.check()
            for host, note in self._shutdowns.end_hung(hosts):
                self._record(host, note)
            now = time.monotonic()
            if self._fault_since is None and self._checker.has_fault(time.time()):
                self._fault_since = now
            if interruptions.happened:
                return "interrupted"
            if self._fault_since is not None:
                if not hosts.any_running or self._has_heard_enough(now - self._fault_since):
                    return "fault"
                continue
            if self._injector.is_over():
                return "drilled"
            if not hosts.any_running:
                return "drilled" if self._manifest.preempted or self._manifest.lost else "finished"
            if self._checker.dry_run_is_over(time.time(), hosts.none_is_at_work):
                return "stopped"
            seconds = self._manifest.job_time(time.time()) - self._manifest.began
            if self._job.options.timeout is not None and seconds > self._job.options.timeout:
                return "timeout"
            self._show_output()
            if now - last_view > _VIEW_SECONDS:
                last_view = now
                doing, is_preparing = waits.status_line(self._checker.run)
                stall = self._checker.stall(time.time())
                with self._writing():
                    self._view.progress(seconds, doing, stall, is_preparing)
            debugger.serve_breakpoints()

    def _has_heard_enough(self, seconds_since_fault: float) -> bool:
        """Whether the other hosts have had their chance to add to the finding."""
        if not self._checker.has_cause(time.time()):  # a lost connection may be heard of before the death behind it
            return seconds_since_fault > _SECONDS_FOR_A_CAUSE
        if seconds_since_fault > max(_GRACE_SECONDS, self._checker.patience(time.time())):
            return True
        if self._checker.all_have_stopped():
            return True
        # A mismatch is proven whoever else comes. After a failure, it matters whether the others fail alike.
        if any(host.failure or host.compiling for host in self._checker.run.hosts.values()):
            return False
        self._looks_asleep = self._looks_asleep + 1 if self._hosts.all_are_asleep() else 0
        return self._looks_asleep >= _LOOKS_FOR_SLEEP

    def _examine_cause(self, debugger: DebuggerTerminal) -> None:
        if cause := self._checker.cause(time.time()):
            hosts = self._checker.run.hosts
            debugger.serve_post_mortem([h for h in cause.hosts if isinstance(hosts[h].failure, Raised)], cause.summary)

    def _catch_up(self) -> None:
        self._drain(self._hosts)
        self._show_output(flush=True)

    def _take_output(self, hosts: Hosts, wait: float) -> bool:
        chunks = list(hosts.output(wait))
        for host, is_error, chunk in chunks:
            # What the hosts complain of after the fault only followed from it. Their logs keep it.
            is_lost = self._fault_since or self._manifest.killed
            self._output.add(host, is_error, chunk, time.monotonic(), show=not (is_error and is_lost))
        return bool(chunks)

    def _drain(self, hosts: Hosts) -> None:
        for _ in range(_DRAIN_ROUNDS):
            if not self._take_output(hosts, 0):
                return

    def _record(self, host: int, event: Event) -> None:
        with contextlib.closing(EventWriter(self._folder, host)) as writer:
            writer.write(event)

    def _read_events(self) -> None:
        for host, event in self._reader.new_events():
            self._injector.hear(event)
            self._checker.observe(host, event)
            if isinstance(event, PodCompileAsked):
                self._compiler.submit(event)
            elif isinstance(event, HandlersDone):
                self._shutdowns.began(host, event)
            elif isinstance(event, NotChecked) and event.was_asked_for:
                self._view.notice(f"cannot check {event.what}")

    def _show_output(self, flush: bool = False) -> None:
        # Once the job is lost, a host may be dying without having died yet.
        hosts = self._checker.run.hosts.items()
        failed = {number for number, host in hosts if host.failure or self._fault_since}
        for line in self._output.ready(time.monotonic(), failed, flush):
            with self._writing():
                self._view.output(line.hosts, line.text, line.is_error)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """A reader that pauses, as `less` does, holds up the hosts that print. The checks' clock then stands still."""
        began = time.time()
        yield
        if time.time() - began > _SECONDS_FOR_A_LINE and not self._manifest.ended:
            self._manifest.pauses.append((began, time.time()))
