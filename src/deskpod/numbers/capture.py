"""Reads the inputs and the results of the job's launches, in each host, and spools what `judge` needs."""

import contextlib
import gc
import itertools
import os
import pickle
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import IO, Any

import numpy as np

from deskpod.jaxapi import host_values
from deskpod.jaxapi.intercept import backend, tracing
from deskpod.jaxapi.intercept.tracing import Traced
from deskpod.numbers import shards
from deskpod.numbers.provenance import is_finite
from deskpod.numbers.shards import Bounds, Part, checksum
from deskpod.numbers.spool import Launch, Leaf, Piece, Site
from deskpod.record.digests import digest
from deskpod.record.events import StateSeen
from deskpod.record.layout import open_private, write_all
from deskpod.record.recorder import Recorder
from deskpod.standin.host_spec import own_spec
from deskpod.support.unnoticed import open_file

WHAT = "the job's numbers"
_ALL_READ = 64  # launches at one site
_SMALL_ALL_READ = 1024
_SMALL_BYTES = 256 << 10
_THEN_EVERY = 64
_KEPT_FIRST = 2
_MOST_KEPT_BYTES = 1 << 30
_MOST_ROWS = 1024  # in a shard
_FEWEST_ROW_BYTES = 8

_Arrays = list[dict[Bounds, np.ndarray]]


@dataclass
class _Begun:
    launch: Launch
    arrays: _Arrays
    is_read: bool
    is_kept: bool


class Capture:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._lock = recorder, threading.Lock()
        self.traces: dict[Traced, int] = {}
        self._launches, self._kept = Counter[Site](), Counter[Traced]()
        self._has_kept_non_finite: set[Site] = set()
        self._files = itertools.count()
        self._spool: IO[bytes] | None = None
        self.has_started = self._is_closed = False

    def install(self) -> None:
        recorder = self._recorder
        begin = recorder.guarded(self._begin, WHAT, was_asked_for=True)
        end = recorder.guarded(self._end, WHAT, was_asked_for=True)

        def launch(traced: Traced, inputs: list[Any], run: Callable[[], Any]) -> Any:
            begun = begin(traced, inputs)
            outputs = run()
            if begun:
                end(begun, outputs)
            return outputs

        backend.around_start(self._starting)
        tracing.around_traced_launches(
            lambda: recorder.active and recorder.is_on_record() and not self._is_closed, launch
        )

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        """Hosts wait for one another as their backends start, so each then knows the others' processes."""
        if self._recorder.active:
            self.has_started = True
            self._recorder.guarded(self._introduce, WHAT, was_asked_for=True)()
        yield

    def _introduce(self) -> None:
        spec = own_spec()
        with self._recorder.off_the_record():
            spec.scratch.spool_owner(spec.rank).write_text(str(os.getpid()))
            spec.scratch.spool_busy(spec.rank).touch()  # removing it later takes no room on a disk that has filled

    def _open(self) -> IO[bytes]:
        if self._spool is None:
            spec = own_spec()
            self._spool = open_file(spec.scratch.spool(spec.rank), "ab", buffering=0, opener=open_private)
        return self._spool

    def close(self) -> None:
        with self._lock, self._recorder.off_the_record():
            self._is_closed = True
            if self._spool:
                self._spool.close()

    def release(self) -> None:
        """What the job's functions have captured may have finalisers, which need Python to be whole."""
        for traced in self.traces:
            traced.call = None
        gc.collect()

    def _begin(self, traced: Traced, inputs: list[Any]) -> _Begun | None:
        if own_spec().rank not in traced.hosts:
            return None
        stack = self._recorder.stack()
        user = [frame for frame in self._recorder.frames_of(stack) if frame.origin == "user"]
        called_at = f"{user[-1].file}:{user[-1].line}" if user else ""
        site = traced.function, _on_any_host(traced.defined_at), _on_any_host(called_at), tuple(traced.hosts)
        number, self._launches[site] = self._launches[site], self._launches[site] + 1
        # All hosts must choose the same launches, so this goes by the whole arrays.
        size = sum(host_values.size_of(value) for value in inputs if value is not None)
        is_read = number < (_SMALL_ALL_READ if size < _SMALL_BYTES else _ALL_READ) or number % _THEN_EVERY < 2
        if not (is_read or own_spec().compares_state) or shards.has_failed(inputs):
            return None
        launch = Launch(site, number, self.traces.setdefault(traced, len(self.traces)), stack, [], [], [])
        launch.data_bytes = size
        parts = [shards.parts_of(value) if shards.is_readable(value) else None for value in inputs]
        self._record_state(launch, "inputs", parts, traced if number == 0 else None)
        if is_read:
            launch.inputs = [each and _leaf(*each, rows_axis=int(traced.is_pmap)) for each in parts]
        is_kept = self._kept[traced] < _KEPT_FIRST
        self._kept[traced] += 1
        # A donated input is gone by the time that its result turns out to be wrong.
        return _Begun(launch, _copies(parts) if is_read and size < _MOST_KEPT_BYTES else [], is_read, is_kept)

    def _end(self, begun: _Begun, outputs: list[Any]) -> None:
        if shards.has_failed(outputs):
            return
        launch = begun.launch
        launch.data_bytes += sum(map(host_values.size_of, outputs))
        parts = [shards.parts_of(value) if shards.is_readable(value) else None for value in outputs]
        self._record_state(launch, "outputs", parts, None)
        if not begun.is_read:
            return
        launch.outputs = [each and _leaf(*each, rows_axis=None) for each in parts]
        size = sum(array.nbytes for each in begun.arrays for array in each.values())
        is_bad = (
            not all(leaf.is_finite for leaf in launch.outputs if leaf) and launch.site not in self._has_kept_non_finite
        )
        with self._lock, self._recorder.off_the_record():
            if len(begun.arrays) == len(launch.inputs) and (begun.is_kept or is_bad or size < _SMALL_BYTES):
                if is_bad and not begun.is_kept:
                    self._has_kept_non_finite.add(launch.site)
                launch.files = [
                    own_spec().scratch.spooled_arrays(own_spec().rank, f"{os.getpid()}-{next(self._files)}")
                ]
                with open_file(launch.files[0], "wb", opener=open_private) as file:
                    pickle.dump((begun.arrays, _copies(parts)), file, pickle.HIGHEST_PROTOCOL)
            write_all(self._open().fileno(), pickle.dumps(launch))

    def _record_state(self, launch: Launch, side: Any, parts: list[Any], first: Traced | None) -> None:
        """For `resume-differs`, which compares two runs and so needs the record."""
        if own_spec().compares_state and len(launch.site[3]) == own_spec().pod.hosts:
            sums = [each and checksum(each[1]) for each in parts]
            for module in list(sys.modules.values()) if first else ():  # a loader's file is in no launch's stack
                if type(module) is ModuleType and isinstance(file := vars(module).get("__file__"), str):
                    self._recorder.save_source(file)
            names, counters, totals = (first.input_names, first.counters, first.totals) if first else ([], [], [])
            totals = [n for n in totals if parts[n] and not any(part.array.any() for part in parts[n][1])]
            self._recorder.write(StateSeen(launch.site[0], launch.stack, side, sums, names, counters, totals))


def _on_any_host(place: str) -> str:
    """Under `--separate-dirs`, each host runs its own copy of the job's files."""
    own = own_spec().directory
    return place.removeprefix(own) if own else place


def _copies(parts: list[tuple[Any, list[Part]] | None]) -> _Arrays:
    firsts = [{part.bounds: part.array for part in reversed(each[1])} if each else {} for each in parts]
    return [{bounds: array.copy() for bounds, array in each.items()} for each in firsts]


def _leaf(shape: tuple[int, ...], parts: list[Part], rows_axis: int | None) -> Leaf:
    leaf = Leaf(shape, hosts=[own_spec().rank] * len(parts))
    for bounds, device, _, array in parts:
        rows: tuple[str, ...] = ()
        if rows_axis is not None and array.ndim > rows_axis and array.size and bounds[0] != (0, shape[0]):
            table = np.ascontiguousarray(array).reshape(int(np.prod(array.shape[: rows_axis + 1])), -1).view(np.uint8)
            rows = (
                tuple(digest(row.data) for row in table)
                if len(table) <= _MOST_ROWS and table.shape[1] >= _FEWEST_ROW_BYTES
                else ()
            )
        leaf.pieces.append(Piece(bounds, device, host_values.digest_of(array), is_finite(array), rows))
    return leaf
