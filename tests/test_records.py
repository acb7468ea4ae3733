"""A record of each released format opens, whole. Never regenerate a sample: add one for a new format."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from deskpod.record import run_folders
from deskpod.record.events import EVENT_TYPES
from deskpod.record.layout import FORMAT_VERSION, RecordFolder
from deskpod.reporting.comparison import compare
from deskpod.reporting.saved_run import analyse
from deskpod.support.errors import DeskpodError
from deskpod.watching.saved_records import analyse_hosts

pytestmark = pytest.mark.quick

RECORDS = Path(__file__).parent / "records"


def test_format_1():
    report = analyse(RecordFolder(RECORDS / "format-1"), "sample")
    assert report.problems == []
    assert [finding.kind for finding in report.findings] == [
        "program-mismatch",
        "init-order",
        "non-addressable-fetch",
        "file-conflict",
    ]
    cause = report.findings[0]
    assert cause.evidence == "host 0   add 0\nhost 1   add 8"
    assert "origin" in cause.locations[0].source


@pytest.mark.parametrize(("sample", "status"), [("format-1-clean", 0), ("format-1-refused", 2)])
def test_format_1_verdicts(sample, status):
    report = analyse(RecordFolder(RECORDS / sample), "sample")
    assert (report.exit_status, report.findings) == (status, [])


def test_format_1_dry_run():
    report = analyse(RecordFolder(RECORDS / "format-1-dry"), "sample")
    assert (report.problems, report.run.ending, report.run.dry_hosts) == ([], "stopped", [0, 1, 7])
    assert [(program.function, program.collectives) for program in report.programs] == [("total", {"all-reduce": 1})]


def test_format_1_drills_and_restart():
    report = analyse(RecordFolder(RECORDS / "format-1-drilled"), "sample")
    assert (report.exit_status, report.findings, report.run.ending) == (0, [], "finished")
    assert report.drills[1] == "host 1 was killed at launch 2 (job.py:13)"
    assert report.drills[2].startswith("the job was restarted")


def test_format_1_watched():
    report = analyse_hosts([RECORDS / "format-1-watched"])
    assert (report.problems, report.run.ending, report.run.hosts) == ([], "aborted", 2)
    assert [finding.kind for finding in report.findings] == ["order-mismatch"]
    assert report.findings[0].locations[1].source == "if jax.process_index() == 0:"


def test_format_1_children_threads_and_files():
    report = analyse(RecordFolder(RECORDS / "format-1-children"), "sample")
    assert (report.problems, [finding.kind for finding in report.findings]) == ([], ["order-mismatch", "file-race"])
    assert 'the job was told "cpu"' in report.not_checked[-1]


@pytest.mark.parametrize(
    ("sample", "kinds"),
    [
        ("format-1-gpus", ["bad-flag", "idle-devices"]),
        ("format-1-mpi", ["init-order"]),
        ("format-1-ray", ["order-mismatch"]),
    ],
)
def test_format_1_posed_pod_and_ray(sample, kinds):
    report = analyse(RecordFolder(RECORDS / sample), "sample")
    assert (report.problems, [finding.kind for finding in report.findings]) == ([], kinds)


def test_format_1_costs():
    report = analyse(RecordFolder(RECORDS / "format-1-costs"), "sample")
    assert (report.problems, [finding.kind for finding in report.findings]) == ([], ["missed-donation"])
    assert (report.programs[-1].memory[0].bytes, report.programs[-1].traffic[0].axes) == (1 << 30, ["data"])


def test_format_1_time_by_line():
    earlier, grown = (analyse(RecordFolder(RECORDS / f"format-1-layers{end}"), "sample") for end in ("", "-grown"))
    assert (earlier.problems + grown.problems, [each.kind for each in grown.findings]) == ([], ["out-of-memory"])
    assert earlier.programs[-1].time[0].place == "train.py:14"


def test_comparison_pairs_an_edited_line_and_passes_an_initialisation_that_was_not_compiled():
    earlier, later = (analyse(RecordFolder(RECORDS / "format-1-layers"), "sample") for _ in range(2))
    step = later.programs[-1]
    step.time = [replace(use, source=f"{use.source} + 1", seconds=use.seconds * 1.01) for use in step.time]
    later.programs.insert(0, replace(step, function="init", estimate=None, is_bounded=True))
    compare(later, earlier, 5)
    assert later.exit_status == 0 and all(line.earlier_seconds for line in later.time_changes[0].lines)


def test_format_1_loops():
    report = analyse(RecordFolder(RECORDS / "format-1-loop"), "sample")
    assert (report.problems, [each.kind for each in report.findings]) == ([], ["held-array", "host-bound"])
    assert "64.00 MiB in 1 copy" in report.findings[1].evidence


def test_format_1_numbers():
    report = analyse(RecordFolder(RECORDS / "format-1-numbers"), "sample")
    assert (report.problems, [each.kind for each in report.findings]) == ([], ["resume-differs", "layout-dependent"])
    assert "`speed`" in report.findings[0].summary


def test_format_1_cached_compiles():
    report = analyse(RecordFolder(RECORDS / "format-1-cached"), "sample")
    assert (report.problems, [each.kind for each in report.findings]) == ([], ["recompile"])
    assert "10 compiles, 0.4 s lost" in report.findings[0].evidence


def test_format_1_orbax_saves():
    report = analyse(RecordFolder(RECORDS / "format-1-saves"), "sample")
    assert (report.problems, [each.kind for each in report.findings]) == ([], ["unshared-disk"])
    assert report.findings[0].evidence == "host 0   /job/run-0\nhost 1   /job/run-1"


def test_format_1_keeps_the_way_back_to_a_cause():
    report = analyse(RecordFolder(RECORDS / "format-1-causes"), "sample")
    assert (report.problems, [place.line for place in report.findings[0].locations]) == ([], [13, 10, 15])
    assert "['b.npy'] on host 1" in report.findings[0].locations[1].note


@pytest.mark.parametrize(
    ("sample", "kind"), [("unfinished", "unfinished-save"), ("declined", "unfinished-save"), ("kernel", "kernel-race")]
)
def test_format_1_saves_and_kernels(sample, kind):
    report = analyse(RecordFolder(RECORDS / f"format-1-{sample}"), "sample")
    assert (report.problems, [each.kind for each in report.findings]) == ([], [kind])


def test_newest_sample_holds_every_kind_of_event():
    files = RECORDS.glob(f"format-{FORMAT_VERSION}*/**/*.jsonl")
    assert {json.loads(line)[0] for file in files for line in file.read_text().splitlines()} == set(EVENT_TYPES)


def test_only_the_newest_runs_are_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".deskpod/notes").mkdir(parents=True)
    for _ in range(run_folders.RUNS_KEPT + 3):
        with run_folders.new_record(None):
            pass
    assert len(list(tmp_path.glob(".deskpod/2*"))) == run_folders.RUNS_KEPT
    assert (tmp_path / ".deskpod/notes").exists()


def test_two_runs_cannot_share_a_folder(tmp_path):
    with run_folders.new_record(tmp_path), pytest.raises(DeskpodError), run_folders.new_record(tmp_path):
        pass
