"""Run `corpusmill pin`: replace each moving revision in params.yaml by the commit that it stands for."""

import argparse
from collections.abc import Iterator

from corpusmill.core import layout
from corpusmill.core.errors import printable, warn
from corpusmill.core.files import read_json
from corpusmill.project.editing import set_params
from corpusmill.settings.params import Params, load_params


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the commits, and change nothing")


def run(arguments: argparse.Namespace) -> None:
    """Look up the commit of each branch or tag, and write it into params.yaml."""
    from corpusmill.hub.client import hub_client, is_commit, resolve_revision

    params = load_params()
    moving = [each for each in _repositories(params) if not is_commit(each[-1])]
    commits = {}
    with hub_client():
        for setting, repo_type, repo, revision in moving:
            _, commits[setting] = resolve_revision(repo, revision, repo_type=repo_type, setting=setting)
    if not commits:
        print("Every revision is already a commit.")
        return
    set_params(
        {f"{setting}.revision": commit for setting, commit in commits.items()}, dry_run=arguments.dry_run
    )
    for setting, _, _, revision in moving:
        print(printable(f"{setting}.revision: {revision} -> {commits[setting]}"))
    _warn_of_older_snapshots(params, commits)


def _repositories(params: Params) -> Iterator[tuple[str, str, str, str]]:
    """Yield the key, the type, the name and the revision of each repository on the Hub."""
    for name, source in params.sources.hub.items():
        yield f"sources.hub.{name}", "dataset", source.dataset, source.revision
    for name, tokenizer in params.pretrained.items():
        yield f"pretrained.{name}", "model", tokenizer.repo, tokenizer.revision


def _warn_of_older_snapshots(params: Params, commits: dict[str, str]) -> None:
    for name, source in params.sources.hub.items():
        metrics, commit = layout.metrics_path("fetch", name), commits.get(f"sources.hub.{name}")
        built = read_json(metrics) if commit and metrics.is_file() else {}
        is_same_request = (built.get("dataset"), built.get("revision")) == (source.dataset, source.revision)
        if is_same_request and built["commit"] != commit:
            warn(f"{name} was fetched at {built['commit']}, and has moved. Pin that to keep its data.")
