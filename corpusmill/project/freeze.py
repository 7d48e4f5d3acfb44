"""Run `corpusmill freeze`: keep a built tokenizer or vocab bundle, whatever becomes of its text."""

import argparse
import tempfile
from pathlib import Path

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError
from corpusmill.project.editing import set_params
from corpusmill.project.frozen import NAMES, FreezeRecord, copy_files, output_named, pointer_path
from corpusmill.project.history import WORKSPACE, Revision, open_revision
from corpusmill.project.record import dvc_hash
from corpusmill.project.repro import repro
from corpusmill.project.stores import git
from corpusmill.project.sync import sync
from corpusmill.settings.base import refuse
from corpusmill.settings.params import Output, load_params


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", choices=NAMES, help=" or ".join(NAMES))
    parser.add_argument(
        "--rev", default=WORKSPACE, help="take the one of this commit, branch, tag or experiment"
    )


def run(arguments: argparse.Namespace) -> int:
    """Copy it to frozen/, mark it in params.yaml, and let its stage record that in dvc.lock."""
    name, params = arguments.name, load_params()
    output, folder = output_named(params, name), layout.frozen_path(name)
    sync(params)  # This refuses a project that needs an upgrade, while nothing is changed.
    set_params({f"{name}.frozen": True}, dry_run=True)
    if folder.exists() and not layout.frozen_record_path(name).exists():
        raise CorpusmillError(f"{folder.as_posix()} is in the way. Move it, and run this again.")
    with tempfile.TemporaryDirectory() as scratch:
        place, record = _as_built(open_revision(arguments.rev, Path(scratch)), output)
        record.write(name)
        copy_files(place, folder)
    tracked = [layout.frozen_record_path(name), folder]
    if output.reader == "bundle":  # Its dense arrays take 68 MB by default, which is too much for git.
        from dvc.cli import main as dvc

        if status := dvc(["add", "--quiet", folder.as_posix()]):
            return int(status)
        tracked[1:] = [pointer_path(name), layout.FROZEN / layout.GITIGNORE]
    git("add", "--", *tracked)  # or `git commit -a` would leave them out
    set_params({f"{name}.frozen": True})
    sync(params := load_params())
    status, _ = repro([name], params)
    print(f"\n{name} is frozen, in {folder.as_posix()}. Builds copy it from there, and never train it.")
    push = ", and run `dvc push`" if output.reader == "bundle" else ""
    print(f"Next: run `corpusmill build`, then commit {layout.FROZEN}/ with the rest{push}.")
    return status


def _as_built(revision: Revision, output: Output) -> tuple[Path, FreezeRecord]:
    """Find a revision's folder, and hold it to dvc.lock. Its text may have changed, but not its settings."""
    name, path = output.name, output.path.as_posix()
    run, metrics = revision.runs.get(name), revision.metrics(output.metrics)
    if not (run and metrics and output.path in run.outs):
        raise CorpusmillError(
            f"{path} is not built in {revision.name}. Run `corpusmill build`, or name a commit with --rev."
        )
    if (place := revision.locate(output.path)) is None:
        fetch = "dvc fetch --all-commits" if revision.commit else "dvc pull"
        raise CorpusmillError(f"{path} of {revision.name} is not here. Run `{fetch} {path}` first.")
    if dvc_hash(place) != run.outs[output.path]:
        raise CorpusmillError(f"{path} is not as dvc.lock records it. Run `dvc checkout --force {path}`.")
    settings = {key: value for key, value in run.settings[name].items() if key != "frozen"}
    metrics.pop("frozen", None)
    record = FreezeRecord(run.outs[output.path], settings, metrics)
    remedy = "Set it back to freeze that one."
    refuse([f"{change}. {remedy}" for change in record.changes(output.entry.settings)])
    return place, record
