"""Times cases on a real GPU: python time_cases.py MODULE RESULTS.json [--dumps FOLDER] [--only PATTERN]"""

import argparse
import collections
import importlib
import json
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from case import Case

SUSTAINED_SECONDS = 0.3  # long enough for the card's power limit to lower its clock
BATCH = 60  # of cases that are compiled together


class Runner:
    def __init__(self, case: Case, dumps: Path | None) -> None:
        options = {"xla_dump_to": str(dumps / case.name), "xla_dump_hlo_as_proto": True} if dumps else {}
        with jax.enable_x64(case.is_wide):
            self.program = case.jitted().lower(*case.shapes()).compile(options)
            self.make = jax.jit(case.make).lower().compile()
        self.case, self.arguments = case, ()

    def seconds(self, launches: int) -> float:
        began = time.perf_counter()
        for _ in range(launches):
            result = self.program(*self.arguments)
            if self.case.carries:
                self.arguments = result, *self.arguments[1:]
        jax.block_until_ready(result)
        return (time.perf_counter() - began) / launches

    def kernels(self) -> dict[str, float]:
        """The seconds of one launch, by the compiler's name for each operation."""
        spent: dict[str, float] = collections.defaultdict(float)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = options.host_tracer_level = 0
        with tempfile.TemporaryDirectory() as folder:
            jax.profiler.start_trace(folder, profiler_options=options)
            self.seconds(1)
            jax.profiler.stop_trace()
            profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        for plane in (plane for plane in profile.planes if plane.name.startswith("/device")):
            for event in (event for line in plane.lines if "Stream" in line.name for event in line.events):
                name = dict(event.stats).get("hlo_op", "")
                spent[f"{name} {event.name[:60]}"] += event.duration_ns / 1e9
        return spent

    def measure(self, profiles: bool) -> dict[str, Any]:
        with jax.enable_x64(self.case.is_wide):
            self.arguments = self.make()
            self.seconds(1)
            found = {"seconds": self.seconds(1)}
            if launches := min(500, round(SUSTAINED_SECONDS / 2 / found["seconds"])):
                self.seconds(launches)
                found["seconds"] = self.seconds(launches)
            found["temporary_bytes"] = self.program.memory_analysis().temp_size_in_bytes
            if profiles and found["seconds"] < SUSTAINED_SECONDS:
                found["kernels"] = self.kernels()
        self.arguments = ()
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module")
    parser.add_argument("results", type=Path)
    parser.add_argument("--dumps", type=Path, help="also keep the compiled programs, and time each kernel")
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    cases = [case for case in importlib.import_module(options.module).cases() if re.search(options.only, case.name)]
    results = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "cases": {}}
    for first in range(0, len(cases), BATCH):
        batch = cases[first : first + BATCH]
        with ThreadPoolExecutor(14) as pool:  # these compiles end first, since their tuning uses the card
            runners = [pool.submit(Runner, case, options.dumps) for case in batch]
        print(f"{time.strftime('%X')} compiled {first + len(batch)} of {len(cases)}", flush=True)
        for case, runner in zip(batch, runners, strict=True):
            try:
                results["cases"][case.name] = runner.result().measure(bool(options.dumps))
            except Exception as error:  # the other cases are still worth their time on the card
                print(f"{case.name}: {error!r}"[:300], flush=True)
            options.results.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
