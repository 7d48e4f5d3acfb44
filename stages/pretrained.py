"""Download a published tokenizer at a fixed revision."""

from corpusmill.core import layout
from corpusmill.hub.cache import record_commit, recorded_commit
from corpusmill.hub.models import download_tokenizer
from corpusmill.settings.params import load_params
from corpusmill.stage import entry, run_stage, write_metrics
from corpusmill.tokens.tokenizer import load_tokenizer


def main(name: str) -> None:
    params = load_params()
    settings, folder = entry(params.pretrained, "pretrained", name), layout.pretrained_path(name)
    repo, revision = settings.repo, settings.revision
    known = recorded_commit(repo, revision, repo_type="model")
    commit = download_tokenizer(repo, revision, folder, setting=f"pretrained.{name}", commit=known)
    tokenizer = load_tokenizer(folder, fast=False)
    record_commit(repo, revision, commit, repo_type="model")
    write_metrics({"repo": repo, "commit": commit, **tokenizer.as_metrics()}, "pretrained", name)


if __name__ == "__main__":
    run_stage(main)
