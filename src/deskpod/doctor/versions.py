"""Checks that jax, jaxlib, libtpu, the CUDA plugins and Python go together.

`all_checks` calls this. The installed packages' own metadata comes before deskpod's table of releases.
"""

import os
import re
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from deskpod.doctor.installation import Installation, shown
from deskpod.findings import Finding, Severity
from deskpod.support import releases

_PLUGINS = ("jax-cuda13-plugin", "jax-cuda12-plugin")  # in the order in which JAX tries them


def _mismatch(summary: str, explanation: str = "", fix: str = "", severity: Severity = "error") -> Finding:
    return Finding("version-mismatch", severity, [], summary, [], "", explanation, fix)


def _numeric(version: Version) -> Version:
    return Version(version.base_version)


def _allows(specifier: SpecifierSet, version: Version) -> bool:
    return specifier.contains(version, prereleases=True) or specifier.contains(_numeric(version))


class _Examination:
    def __init__(self, installed: Installation, jax: Version) -> None:
        self._installed, self._jax = installed, jax
        self._release = releases.nearest(jax.base_version)
        self._is_listed = Version(self._release.jax) == _numeric(jax)
        self._jaxlib = installed.version("jaxlib")
        self._plugins = [
            name for name in _PLUGINS if installed.packages.keys() & {name, name.replace("plugin", "pjrt")}
        ]

    def _jaxlib_range(self) -> SpecifierSet:
        stated = self._installed.wanted_by("jax").get("jaxlib")
        oldest = f">={self._release.oldest_jaxlib}" if self._is_listed else ""
        return (stated.specifier if stated else SpecifierSet(oldest)) & SpecifierSet(f"<={self._jax.base_version}")

    def _libtpu_pin(self) -> Requirement | None:
        stated = self._installed.wanted_by("jax", "tpu")
        listed = Requirement(f"{self._release.libtpu_package}=={self._release.libtpu}") if self._is_listed else None
        pin = stated.get("libtpu") or stated.get("libtpu-nightly") or listed
        return pin and Requirement(f"{pin.name}{pin.specifier}")

    def faults(self, tpu_failure: Finding | None) -> Iterator[Finding]:
        installed, jax, jaxlib = self._installed, self._jax, self._jaxlib
        if jaxlib is None:
            yield _mismatch(f"jax {jax} is installed without jaxlib", "`import jax` fails.")
        elif not _allows(self._jaxlib_range(), jaxlib):
            summary = f"jaxlib {jaxlib} is too {'new' if _numeric(jaxlib) > _numeric(jax) else 'old'} for jax {jax}"
            yield _mismatch(f"{summary}, which needs {self._jaxlib_range()}", "`import jax` fails.")
        for owner, name, requirement in self._unmet():
            has = f"{name} {installed.version(name)} is installed" if installed.version(name) else "it is missing"
            yield _mismatch(f"{owner} needs {name}{requirement.specifier}, and {has}", "`import jax` may fail.")
        for plugin in self._plugins:
            for name in (plugin, plugin.replace("plugin", "pjrt")):
                version = installed.version(name)
                if version is None:
                    yield _mismatch(f"{name} is missing, and the CUDA plugin needs both parts", "JAX finds no GPU.")
                elif jaxlib and _numeric(version) != _numeric(jaxlib):
                    effect = 'JAX only warns, and then fails with "No FFI handler registered".'
                    yield _mismatch(f"{name} {version} does not go with jaxlib {jaxlib}", effect)
        if pin := self._unmet_libtpu():
            name = self._libtpu_in_use()
            summary = f"{name} {installed.version(name)} is not the {pin} that jax {jax} was released with"
            effect = "JAX does not check this. Far from its pin, libtpu fails with a PJRT API error, or in Pallas."
            finding = _mismatch(summary, effect, severity="warning")
            if tpu_failure:
                finding.severity, finding.explanation = "error", "The TPU compiler does not start with it."
                finding.evidence = f"\n{tpu_failure.evidence}"
            yield finding

    def _unmet(self) -> list[tuple[str, str, Requirement]]:
        return [
            (owner, name, requirement)
            for owner in ("jax", "jaxlib")
            for name, requirement in self._installed.wanted_by(owner).items()
            if name != "jaxlib"
            and (owner == "jax" or name not in self._installed.wanted_by("jax") or self._installed.version(name))
            and not ((version := self._installed.version(name)) and _allows(requirement.specifier, version))
        ]

    def _libtpu_in_use(self) -> str:
        nightly = self._installed.version("libtpu-nightly")
        # JAX 0.4.35 to 0.5.0 pin a package of that name which has no files.
        is_empty = nightly is None or "cleanup" in str(nightly)
        return "libtpu" if "libtpu" in self._installed.packages else "" if is_empty else "libtpu-nightly"

    def _unmet_libtpu(self) -> Requirement | None:
        pin, version = self._libtpu_pin(), self._installed.version(self._libtpu_in_use())
        if pin is None or version is None or os.path.isfile(os.environ.get("TPU_LIBRARY_PATH", "")):
            return None
        return None if pin.name == self._libtpu_in_use() and _allows(pin.specifier, version) else pin

    def remedy(self) -> str:
        """One command for all. It keeps jax, and the newest of jaxlib and its plugins that goes with it."""
        allowed = self._jaxlib_range()
        present = (self._installed.version(name) for name in ("jaxlib", *self._plugins))
        fitting = [_numeric(version) for version in present if version and _allows(allowed, version)]
        oldest = [Version(bound.version) for bound in allowed if bound.operator in (">=", "==")]
        # Not every jax has a jaxlib of its own number, and the oldest that it allows always exists.
        jaxlib = max(fitting or oldest or [_numeric(self._jax)])
        words = [f"jax=={self._jax}", f"jaxlib=={jaxlib}"]
        words += [
            f"{plugin.replace('plugin', part)}=={jaxlib}" for plugin in self._plugins for part in ("plugin", "pjrt")
        ]
        words += [f"{name}{requirement.specifier}" for _, name, requirement in self._unmet()]
        if pin := self._unmet_libtpu():
            words.append(str(pin))
            if pin.name == "libtpu-nightly":
                words += ["-f", "https://storage.googleapis.com/jax-releases/libtpu_releases.html"]
        return self._installed.pip("install", *dict.fromkeys(words))


def _needs_newer_python(installed: Installation, jax: Version) -> str:
    try:
        wanted = SpecifierSet(
            installed.packages["jax"].requires_python or f">=3.{releases.nearest(jax.base_version).python}"
        )
    except InvalidSpecifier:
        return ""
    return "" if wanted.contains(re.sub(r"[^\d.].*", "", installed.python_version)) else str(wanted)


def shadowed_by(file: str) -> Finding:
    return Finding("shadowed", "error", [], f"{shown(file)} hides JAX", [], fix="rename that file")


def check_versions(installed: Installation, tpu_failure: Finding | None = None) -> list[Finding]:
    """`tpu_failure` is the finding of a TPU compiler that did not start, once that has been tried."""
    jax = installed.version("jax")
    if jax is None:  # a checkout has no version
        fix = f"install it:\n{installed.pip('install', 'jax')}"
        return [] if installed.jax_file else [_mismatch("JAX is not installed", fix=fix)]
    findings = []
    if installed.jax_file and not installed.jax_file.endswith("__init__.py"):
        findings.append(shadowed_by(installed.jax_file))
    if wanted := _needs_newer_python(installed, jax):
        minor = int(installed.python_version.split(".")[1])
        newest = [release.jax for release in releases.table() if release.python <= minor and not release.yanked][-1:]
        command = installed.pip("install", *(f"jax=={version}" for version in newest or [str(jax)]))
        summary = f"jax {jax} needs Python {wanted}, and this is {installed.python_version}"
        return [*findings, _mismatch(summary, fix=f"use a newer Python, or an older JAX:\n{command}")]
    release = releases.nearest(jax.base_version)
    if release.yanked and release.jax == jax.base_version:
        following = next(later.jax for later in releases.table() if Version(later.jax) > jax)
        fix = f"take the next release:\n{installed.pip('install', f'jax=={following}', f'jaxlib=={following}')}"
        findings.append(_mismatch(f"jax {jax} was withdrawn, for a serious bug", fix=fix))
    examination = _Examination(installed, jax)
    for finding in examination.faults(tpu_failure):
        finding.evidence = describe(installed) + finding.evidence
        finding.fix = f"this mends every version at once; then restart Python:\n{examination.remedy()}"
        findings.append(finding)
    if all(plugin in installed.packages for plugin in _PLUGINS):
        command = installed.pip("uninstall", "jax-cuda12-plugin", "jax-cuda12-pjrt")
        summary = "the plugins for CUDA 12 and CUDA 13 are both installed"
        findings.append(_mismatch(summary, "JAX tries 13 first.", f"keep one:\n{command}", "warning"))
    return findings


def describe(installed: Installation) -> str:
    names = filter(re.compile(r"jax|jaxlib|libtpu(-nightly)?|jax-(cuda|rocm)\d+-\w+").fullmatch, installed.packages)
    packages = (f"{name} {installed.version(name)}" for name in sorted(names, key=len))
    return ", ".join([f"Python {installed.python_version}", *packages])
