"""Open what `compare` and `tune` need from a project: its sources, a tokenizer and the text to score."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.snapshots import Snapshot, open_snapshot
from corpusmill.evaluate.encoding import Encoding
from corpusmill.evaluate.targets import Targets, TargetSource, choose_targets
from corpusmill.outputs.lock import read_lock
from corpusmill.project import layout
from corpusmill.project.kinds.compare import BYTES, usual_tokenizers
from corpusmill.project.kinds.held_out import load_held_out
from corpusmill.project.settings.messages import suggestion
from corpusmill.project.table import Params
from corpusmill.tokens.tokenizer import load_tokenizer

_SCORED_SHARE = 0.2  # at most, of a source that is trained on and has nothing held out


def require_sources(params: Params, names: Sequence[str]) -> None:
    known = params.sources.names()
    for name in names:
        if name not in known:
            raise CorpusmillError(f"params.yaml has no source {name!r}. {suggestion(name, known)}")
        if names.count(name) > 1:
            raise CorpusmillError(f"{name} is named twice. Name each source once.")


def open_sources(params: Params, names: Sequence[str]) -> dict[str, Snapshot]:
    require_sources(params, names)
    return {name: open_snapshot(layout.snapshot_path(name)) for name in names}


def built_tokenizer(params: Params, sources: Sequence[str]) -> str:
    """A command can go on without a tokenizer that is not built yet. It prints which it took."""
    return next(path for path in usual_tokenizers(params, sources) if path == BYTES or Path(path).exists())


def open_encoding(path: str, sources: Mapping[str, Snapshot]) -> Encoding:
    if path == BYTES:
        return Encoding(None)
    return Encoding(
        load_tokenizer(path, sample=[text for each in sources.values() for text in each.sample(16)])
    )


def open_targets(params: Params, names: Sequence[str], trained: Iterable[str], encoding: Encoding) -> Targets:
    """With no `names`, all of `held_out`. `trained` are the sources that the models will read."""
    held_out, sources = load_held_out(params).snapshots, {}
    if not names and not held_out:
        raise CorpusmillError(
            "There is no text to score, as `held_out` in params.yaml sets none aside. Name the sources "
            f"that the model should be good at, such as `--on {params.sources.names()[-1]}`."
        )
    require_sources(params, names)
    trained_on = {source for name in trained for source in params.made_from(name)}
    for name in names or sorted(held_out):
        if name in held_out:
            sources[name] = TargetSource(held_out[name])
        else:
            _warn_if_selected_by(params, name, trained_on)
            share = _SCORED_SHARE if params.made_from(name) & trained_on else 1
            sources[name] = TargetSource(open_snapshot(layout.snapshot_path(name)), share)
    return choose_targets(sources, encoding, held_out=held_out.values())


def _warn_if_selected_by(params: Params, target: str, trained_on: set[str]) -> None:
    """The leak check guards the compared model, but not a classifier that chose its text."""
    for name, selected in params.sources.selected.items():
        if (
            name in trained_on
            and selected.like
            and params.made_from(selected.like) & params.made_from(target)
        ):
            warn(
                f"{name} was selected by examples that may be among the scored text of {target}, which "
                f"flatters it. Add {target} to `held_out` in params.yaml, and run `dvc repro`."
            )


def warn_if_stale(params: Params, names: Iterable[str]) -> None:
    """A command reads the sources as they are on disk, which may be from before an edit of params.yaml."""
    sources = {source for name in names for source in params.made_from(name)}
    entries = [entry for name in sorted(sources) if (entry := params.source(name))]
    stages = [f"{stage.name}@{entry.name}" for entry in entries for stage in entry.settings.STAGES]
    lock = read_lock()
    changes = [
        change.key
        for stage in [*stages, "held_out"]
        if stage in lock
        for change in lock[stage].changes(params)
    ]
    if changes:
        warn(
            f"{changes[0]} has changed since the last build, and this measures the old data. Run `dvc repro`."
        )
