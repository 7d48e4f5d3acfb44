"""Read a project as it was at a commit or an experiment.

A commit's files are laid out in a scratch folder as links into DVC's cache, so that the ordinary readers open
them. Nothing is checked out or fetched.
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import write_bytes
from corpusmill.project.lock import Run, parse_lock
from corpusmill.project.stores import DvcCache, file_at, git
from corpusmill.settings.params import Output, Params, load_params, parse_params

WORKSPACE = "workspace"


@dataclass
class Revision:
    """A project as it was at a commit or an experiment, or as it is in the workspace."""

    name: str
    commit: str | None  # None for the workspace
    scratch: Path
    _located: dict[Path, Path | None] = field(default_factory=dict)
    _cache: DvcCache = field(default_factory=DvcCache)

    def read(self, path: Path) -> bytes | None:
        """Read a file that git tracks, or return None if this revision lacks it."""
        if self.commit is None:
            return path.read_bytes() if path.is_file() else None
        return file_at(self.commit, path)

    @cached_property
    def params(self) -> Params:
        if self.commit is None:
            return load_params()
        if (content := self.read(layout.PARAMS)) is None:
            raise CorpusmillError(f"{self.name} has no params.yaml here. Run this in a project's root.")
        return parse_params(content, f"{self.name}:params.yaml")

    def metrics(self, path: Path) -> dict[str, Any]:
        """Read a metrics file. It is empty if its stage has not run."""
        try:
            return dict(json.loads(self.read(path) or "{}"))
        except (ValueError, TypeError):
            raise self._damaged(path) from None

    @cached_property
    def outputs(self) -> dict[str, Output]:
        """The outputs that the settings ask for, by name."""
        return {output.name: output for output in self.params.outputs()}

    @cached_property
    def runs(self) -> dict[str, Run]:
        """The last run of each stage, less the stale one of a source that has changed its kind."""
        try:
            runs = parse_lock(self.read(layout.LOCK) or b"")
        except CorpusmillError:
            raise self._damaged(layout.LOCK) from None
        makers = {output.path: output.stage for output in self.outputs.values() if output.stage in runs}
        return {
            name: run for name, run in runs.items() if all(makers.get(out, name) == name for out in run.outs)
        }

    def built_with(self, output: Output) -> dict[str, Any]:
        """Return the settings that an output was built with, by dotted key."""
        return flatten(self.runs[output.stage].settings) if output.stage in self.runs else {}

    def unbuilt_settings(self) -> list[str]:
        """List the settings that were changed since the stage that builds with them last ran.

        Other stages don't count: the report lists `shards`, and may be older than shards that are fresh.
        """
        runs = (self.runs[output.stage] for output in self.outputs.values() if output.stage in self.runs)
        keys = set()
        for change in (change for run in runs for change in run.changes(self.params)):
            built, now = (flatten({change.key: value}) for value in (change.built, change.now))
            keys |= {key for key in built | now if built.get(key, ...) != now.get(key, ...)} or {change.key}
        return sorted(keys)

    def hash_read(self, output: Output, dep: Path) -> str | None:
        """Return the hash that `dep` had when the output was built, by dvc.lock."""
        return self.runs[output.stage].deps.get(dep) if output.stage in self.runs else None

    def locked_hash(self, path: Path) -> str | None:
        return next((md5 for tracked, md5 in self._tracked() if tracked == path), None)

    def locate(self, path: Path) -> Path | None:
        """Return where this revision's file or folder can be read, if all of it can."""
        if self.commit is None and path.exists():
            return path
        if path.is_absolute() or ".." in path.parts:
            return None
        for tracked, md5 in self._tracked():
            if path.is_relative_to(tracked):
                if tracked not in self._located:
                    self._located[tracked] = self._from_cache(tracked, md5) or self._from_git(tracked)
                place = self._located[tracked]
                return place / path.relative_to(tracked) if place else None
        return None

    def _tracked(self) -> Iterator[tuple[Path, str]]:
        """Yield each path in dvc.lock with its hash: outputs, and then deps, such as a user's tokenizer."""
        for run in self.runs.values():
            yield from run.outs.items()
        for run in self.runs.values():
            yield from run.deps.items()

    def _from_cache(self, path: Path, md5: str) -> Path | None:
        hashes = self._cache.files_of(path, md5)
        files = {name: self._cache.path(each).resolve() for name, each in hashes.items()}
        is_inside = all(".." not in name.parts and not name.anchor for name in files)
        if not (files and is_inside and all(map(Path.is_file, files.values()))):
            return None
        for name, cached in files.items():
            link = self.scratch / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            try:
                link.symlink_to(cached)
            except OSError:  # Windows allows links only in developer mode
                shutil.copyfile(cached, link)
        return self.scratch / path

    def _from_git(self, path: Path) -> Path | None:
        listing = self.commit and git("ls-tree", "-rz", "--name-only", self.commit, "--", path.as_posix())
        if not listing:
            return None
        for name in map(Path, os.fsdecode(listing).rstrip("\0").split("\0")):
            write_bytes(self.scratch / name, self.read(name) or b"")
        return self.scratch / path

    def _damaged(self, path: Path) -> CorpusmillError:
        return CorpusmillError(
            f"{path.as_posix()} can't be read in {self.name}. Look for a merge conflict in it, or choose "
            "another revision."
        )


def open_revision(name: str, scratch: Path) -> Revision:
    """Open a commit, a branch, a tag, an experiment or the workspace."""
    return Revision(name, None if name == WORKSPACE else _resolve(name), scratch)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Join nested keys with dots: {"a": {"b": 1}} -> {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _resolve(name: str) -> str:
    """Find a commit as DVC does: git's names first, then experiments, preferring one made from HEAD."""
    if commit := _commit(name):
        return commit
    refs = git("for-each-ref", "--format=%(refname) %(objectname)", "refs/exps/[0-9a-f][0-9a-f]/*/*")
    if refs is None:
        raise CorpusmillError("This folder is not in a git repository. Run this in a project's root.")
    by_baseline = {}
    for line in refs.decode(errors="replace").splitlines():
        ref, commit = line.split(" ")
        *_, prefix, rest, experiment = ref.split("/")
        if experiment == name:
            by_baseline[prefix + rest] = commit
    if not by_baseline:
        raise CorpusmillError(
            f"{name} is not a commit, a branch, a tag, a finished experiment or `{WORKSPACE}`. "
            "`git log` and `dvc exp list --all-commits` list them."
        )
    if len(by_baseline) > 1 and _commit("HEAD") not in by_baseline:
        commits = ", ".join(commit[:7] for commit in by_baseline.values())
        raise CorpusmillError(f"Several experiments are named {name}. Give one of their commits: {commits}.")
    return by_baseline.get(_commit("HEAD"), next(iter(by_baseline.values())))


def _commit(name: str) -> str:
    found = git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
    return (found or b"").decode().strip()
