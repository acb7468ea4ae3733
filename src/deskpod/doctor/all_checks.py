"""Runs each of `doctor`'s checks, and puts what they find in order. `cli` calls `examine`."""

import os
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from deskpod.doctor import environment_variables, installation, removed_apis, smoke_tests, tpu_lock, versions
from deskpod.findings import Diagnosis, Finding
from deskpod.support import releases
from deskpod.support.hostsets import counted


def _check_scripts(
    installed: installation.Installation, paths: Sequence[str], jax: Version
) -> tuple[list[Finding], list[str], int]:
    unasked = []

    def find_lacking(names: list[str]) -> dict[str, str]:
        lacking = smoke_tests.lacking_names(installed, names)
        if lacking is None:
            unasked.append("the scripts' names but for the best known, since JAX does not start")
        return lacking or {}

    has_lazy_annotations = tuple(map(int, installed.python_version.split(".")[:2])) >= (3, 14)
    findings, unread, files = removed_apis.check_scripts(paths, jax, find_lacking, has_lazy_annotations)
    return findings, unread + unasked, files


def _hiding_files(paths: Sequence[str]) -> list[Finding]:
    """Python looks in a script's own folder first. Inside a package, such a file may be a module of that."""
    folders = dict.fromkeys(Path(path) if os.path.isdir(path) else Path(path).parent for path in paths or ["."])
    files = [folder / "jax.py" for folder in folders if not (folder / "__init__.py").exists()]
    return [versions.shadowed_by(str(file)) for file in files if file.is_file()]


def examine(python: str, paths: Sequence[str]) -> Diagnosis:
    installed = installation.inspect(python)
    newest = Version(releases.table()[-1].jax)
    jax = Version((installed.version("jax") or newest).base_version)
    in_scripts, not_checked, files = _check_scripts(installed, paths, jax)
    of_versions = versions.check_versions(installed)
    findings = [
        *of_versions,
        *([] if any(finding.kind == "shadowed" for finding in of_versions) else _hiding_files(paths)),
        *tpu_lock.check_lock(),
        *in_scripts,
        *environment_variables.check_variables(os.environ, jax.release),
    ]
    works = []
    if any(finding.severity == "error" for finding in of_versions):
        not_checked.append("JAX, Gloo and the compilers at work, until the versions are mended")
    else:
        tried = smoke_tests.run_trials(installed)
        # A libtpu off its pin is only a warning, until it is seen to fail. It then explains that failure.
        if (failure := tried.tpu_failure) and (proved := versions.check_versions(installed, failure)) != of_versions:
            findings[: len(of_versions)] = proved
            tried.findings.remove(failure)
        findings[:0] = tried.findings
        works, not_checked = tried.works, not_checked + tried.not_checked
        if tried.jax_starts:
            of_hooks, holding, off = smoke_tests.check_hooks(installed)
            findings, works, not_checked = findings + of_hooks, works + holding, not_checked + off
    if (library := os.environ.get("TPU_LIBRARY_PATH")) and os.path.isfile(library):
        not_checked.append("libtpu's version, since TPU_LIBRARY_PATH replaces the package")
    if installed.version("jax") is None and installed.jax_file:
        not_checked.append("versions: this JAX is a checkout, and not an installed package")
    subject = versions.describe(installed)
    if paths:
        subject += f"; {counted(files, 'script')}"
    findings.sort(key=lambda finding: finding.severity != "error")
    return Diagnosis(subject, findings, [*not_checked, "the accelerators themselves, and the other hosts"], works)
