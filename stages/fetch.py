"""Snapshot a Hugging Face dataset, downloading only as much of it as the budget needs."""

from corpusmill.stage import entry, layout, load_params, publish_source, run_stage
from corpusmill.steps import Request, feeds_kto, fetch, read_options, record_commit, recorded_commit


def main(name: str) -> None:
    params = load_params()
    source = entry(params.sources.hub, "sources.hub", name)
    request = Request(
        dataset=source.dataset, config=source.config, split=source.split, revision=source.revision
    )
    options = read_options(
        f"sources.hub.{name}", source.model_dump() | {"keep_rejected": feeds_kto(params, name)}
    )
    known = recorded_commit(source.dataset, source.revision, repo_type="dataset")
    manifest = fetch(request, layout.snapshot_path(name), options, include=source.include, commit=known)
    record_commit(source.dataset, source.revision, manifest["commit"], repo_type="dataset")
    publish_source(manifest, "fetch", name)


if __name__ == "__main__":
    run_stage(main)
