"""Snapshot a Hugging Face dataset, downloading only as much of it as the budget needs."""

from corpusmill.stage import layout, load_params, publish_source, run_stage
from corpusmill.steps import fetch, record_commit, recorded_commit


def main(name: str) -> None:
    params = load_params()
    source = params.sources.hub[name]
    known = recorded_commit(source.dataset, source.revision, repo_type="dataset")
    manifest = fetch(source, layout.snapshot_path(name), commit=known, keep_rejected=params.feeds_kto(name))
    record_commit(source.dataset, source.revision, manifest["commit"], repo_type="dataset")
    publish_source(manifest, "fetch", name)


if __name__ == "__main__":
    run_stage(main)
