"""Download a published tokenizer at a fixed revision."""

from corpusmill.stage import layout, load_params, run_stage, write_metrics
from corpusmill.steps import download_tokenizer, load_tokenizer, record_commit, recorded_commit


def main(name: str) -> None:
    settings, folder = load_params().pretrained[name], layout.pretrained_path(name)
    known = recorded_commit(settings.repo, settings.revision, repo_type="model")
    commit = download_tokenizer(settings, folder, commit=known)
    tokenizer = load_tokenizer(folder, fast=False)
    record_commit(settings.repo, settings.revision, commit, repo_type="model")
    write_metrics({"repo": settings.repo, "commit": commit, **tokenizer.as_metrics()}, "pretrained", name)


if __name__ == "__main__":
    run_stage(main)
