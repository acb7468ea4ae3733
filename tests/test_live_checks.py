"""What an analyser says while a simulated job runs, and what passes through the coordinator."""

import contextlib
import re
import signal
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from cluster_simulation import Coordinator, Host, Live
from hypothesis import given
from hypothesis import strategies as st

from deskpod.probe import host_setup, wait_timing
from deskpod.record import events
from deskpod.record.recorder import Recorder
from deskpod.watching.host_tracker import HostTracker, IsolatedWait
from deskpod.watching.kv_exchange import Exchange, Unreachable
from deskpod.watching.live_analysis import CannotCompare
from deskpod.watching.running_clock import RunningClock

pytestmark = pytest.mark.quick


def training(size=3, rounds=8, steps=5, **options):
    live = Live([Host(rank, size, skew=1000.0 * rank) for rank in range(size)], **options)
    for _ in range(rounds):
        for host in live.hosts:
            host.train(steps, seconds=0.5 / steps)
        live.round()
    return live


def leave_host_1_behind(live):
    for host in live.hosts[::2]:
        host.launch()
    live.hosts[1].add(events.Sampled(live.hosts[1].at(6)))


@given(st.randoms(use_true_random=True), st.integers(2, 4))
def test_analysers_get_every_event_once_and_in_order(random, size):
    coordinator = Coordinator()
    exchanges = [Exchange(coordinator, rank, size) for rank in range(size)]
    sent = [b""] * size

    def take_turn(rank):
        sent[rank] += (lines := b"%d\n" % len(sent[rank]))
        exchanges[rank].send(lines)
        busy.add(rank)
        with contextlib.suppress(Unreachable):
            exchanges[rank].round()
        busy.remove(rank)

    def interrupt():
        """Between two calls of one host, others make whole rounds; and calls fail."""
        if len(busy) < 2 and random.random() < 0.3:
            take_turn(random.choice([rank for rank in range(size) if rank not in busy]))
        return random.random() < 0.1

    busy, coordinator.fails = set(), interrupt
    for _ in range(25):
        take_turn(random.randrange(size))
    coordinator.fails = lambda: False
    for exchange in exchanges * 5:
        exchange.round()
    for analyser in (exchanges[0], exchanges[-1]):
        batches = [each for delivery in analyser.deliveries for each in delivery.batches]
        got = [b"".join(zlib.decompress(b.content) for owner, b in batches if owner == rank) for rank in range(size)]
        assert got == sent
    assert max(map(len, coordinator.keys.values())) < 16, "what has been read is still stored"


def test_traffic_grows_with_the_hosts_and_storage_not_with_time():
    small, large, long = (training(*size).coordinator for size in [(8, 10), (32, 10), (8, 60)])
    assert large.bytes <= 4.1 * small.bytes and large.calls <= 4 * small.calls
    assert sum(map(len, long.keys.values())) < 1.2 * sum(map(len, small.keys.values()))


@pytest.mark.parametrize("steps", [5, 300])
def test_error_is_said_and_later_aborts(steps):
    live = training(steps=steps, abort_after=20)
    assert live.findings == {}
    for host in live.hosts:
        host.launch("train_step" if host.rank else "evaluate")
    assert (live.wait(5), live.analyser.abort) == ([("order-mismatch", "error")], "")
    assert live.findings["cause"].locations[0].source.strip() == "loss = evaluate(state)"
    live.wait(20)
    assert live.analyser.abort.startswith("order-mismatch") and len(live.findings) == 1


def test_stall_is_a_warning_and_then_an_error():
    live = training(abort_after=100)
    leave_host_1_behind(live)
    assert live.wait(28) == []
    assert (live.wait(60), live.analyser.abort) == ([("stall", "warning")], "")
    assert live.wait(15)[1:] == [("stall", "error")] and "for host 1 (train.py:6)" in live.analyser.abort


def test_hosts_that_all_wait_for_one_result_stall():
    live = training(abort_after=10)
    for host in live.hosts:
        host.wait(0, blocked_at="train_step")
    assert live.wait(12) == [("stall", "error")] and re.search(r"0-2 have .* for a result", live.analyser.abort)


@pytest.mark.parametrize("why", ["compiling", "importing", "all busy", "others finished", "ignored", "wait is over"])
def test_quiet_that_is_no_stall(why):
    live = training(abort_after=10, ignore=["stall:train.py:6"] * (why == "ignored"))
    late = live.hosts[1]
    if why in ("compiling", "importing", "ignored"):
        leave_host_1_behind(live)
    if why == "compiling":
        late.add(events.CompileBegan("train_step", "", late.at(3), []))
    elif why == "importing":
        late.add(events.Sampled(late.at(6), importing="tensorflow"))
    elif why == "others finished":
        for host in live.hosts[::2]:
            host.add(events.Met("finish", 0))
    elif why == "wait is over":
        late.wait(0, blocked_at="load")
        late.add(events.Unblocked())
    assert (live.wait(100), live.analyser.abort) == ([], "")
    if why == "compiling":  # nor does that time count afterwards
        late.add(events.CompileEnded(100.0))
        assert live.wait(5) == []


def test_long_compile_is_excused_beside_a_short_one_and_through_a_silence():
    live = training(abort_after=20)
    leave_host_1_behind(live)
    late = live.hosts[1]
    for event in [events.CompileBegan("train_step", "", late.at(3), []) for _ in range(2)] + [events.CompileEnded(1)]:
        late.add(event)
    assert live.wait(100) + live.wait(10, silent=[1]) == []
    assert live.wait(15, silent=[1]) == [("stall", "error")]


def test_exception_of_a_signal_handler_reaches_the_job():
    def time_out(number, frame):
        raise TimeoutError

    recorder, previous = Recorder(mock.Mock()), signal.signal(signal.SIGWINCH, time_out)
    try:
        with pytest.raises(TimeoutError):
            recorder.guarded(lambda: signal.raise_signal(signal.SIGWINCH), "checks")()
        assert recorder.guarded(lambda: 1 / 0, "checks")() is None
    finally:
        signal.signal(signal.SIGWINCH, previous)


def test_launch_that_raised_is_no_wait(monkeypatch):
    monkeypatch.setattr(wait_timing, "_LONG_WAIT", 0)
    recorder = Recorder(sink := mock.Mock(**{"save_blob.return_value": ""}))
    timer = wait_timing.WaitTimer(recorder)
    timer.launching(recorder.stack())
    with ThreadPoolExecutor(1) as background:
        timer.note(True)
        background.submit(timer.look).result()
        timer.note(False)
        background.submit(timer.look).result()
    written = [type(call.args[0]) for call in sink.write.call_args_list]
    assert [kind for kind in written if "locked" in kind.__name__] == [events.Blocked, events.Unblocked]


def test_silent_host_is_no_stall_while_the_job_goes_on():
    live = training(abort_after=10)
    for _ in range(60):
        for host in live.hosts:
            host.train(5)
        live.round(silent=[1])
    assert (live.wait(3), live.analyser.abort) == ([], "")


def test_job_that_is_watched_only_on_some_hosts_is_not_compared():
    live = Live([Host(rank, 3) for rank in range(3)], abort_after=5)
    with pytest.raises(CannotCompare, match="nothing has come from host 1"):
        live.wait(130, silent=[1])
    assert (live.findings, live.analyser.abort) == ({}, "")


def test_flags_that_may_differ_are_left_out(monkeypatch):
    own = "--xla_dump_to=/3 --xla_gpu_pgle_profile_file_or_directory_path=p --xla_force_host_platform_device_count=2"
    monkeypatch.setenv("XLA_FLAGS", f"{own} --xla_gpu_enable_triton_gemm --xla_gpu_autotune_level=0")
    monkeypatch.setenv(
        "LIBTPU_INIT_ARGS", "--megascale_slice_id=1 --megascale_port=8 --xla_tpu_scoped_vmem_limit_kib=9"
    )
    assert host_setup.flags({}).facts == {
        "--xla_gpu_enable_triton_gemm in XLA_FLAGS": "true",
        "--xla_gpu_autotune_level in XLA_FLAGS": "0",
        "--xla_tpu_scoped_vmem_limit_kib in LIBTPU_INIT_ARGS": "9",
    }


def test_time_for_which_the_job_was_suspended_does_not_count():
    times = iter([0.0, 0.1, 0.2, 3600.2, 3600.3, 3600.3])
    clock = RunningClock(1000.0, lambda: next(times))
    for _ in range(4):
        clock.tick()
    assert (clock.seconds, clock.now()) == (pytest.approx(1.3), 4600.3)


@pytest.mark.parametrize(("is_connected", "warning", "error"), [(False, 30, 300), (True, 30, 60)])
def test_host_that_reaches_no_other_times_its_own_wait(is_connected, warning, error):
    tracker = HostTracker()
    for event in (events.Met("join", 0), events.Introduced(1, 2, "node", [], []), events.Blocked(0)):
        list(tracker.follow(event))
    wait = IsolatedWait(tracker, 60, [])
    told = {time: finding.severity for time in range(400) if (finding := wait.finding(time, is_connected))}
    assert told == {warning: "warning", error: "error"}
