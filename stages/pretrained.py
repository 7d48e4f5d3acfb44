"""Download a published tokenizer at a fixed revision."""

from corpusmill.project import layout
from corpusmill.project.settings.params import load_params
from corpusmill.project.stage import entry, run_stage, write_metrics
from corpusmill.tokens.pretrained import download_tokenizer
from corpusmill.tokens.tokenizer import load_tokenizer


def main(name: str) -> None:
    params = load_params()
    settings, folder = entry(params.pretrained, "pretrained", name), layout.pretrained_path(name)
    commit = download_tokenizer(settings.repo, settings.revision, folder, setting=f"pretrained.{name}")
    tokenizer = load_tokenizer(folder, fast=False)
    write_metrics({"repo": settings.repo, "commit": commit, **tokenizer.as_metrics()}, "pretrained", name)


if __name__ == "__main__":
    run_stage(main)
