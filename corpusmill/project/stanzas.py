"""Our part of dvc.yaml as plain data, from the sections that params.yaml has.

A stanza looks a value up with `${...}` wherever DVC can, so that most edits leave it as it is.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from corpusmill.core import layout
from corpusmill.project import revisions
from corpusmill.settings.artifacts import SPLITS, CorpusSettings, HoldoutSettings
from corpusmill.settings.base import Entry, Input, Kind, Stage
from corpusmill.settings.params import Params

Stanza = dict[str, Any]

COVERAGE_PLOT = "Token coverage of the corpora"

_CHECKED = layout.CHECKED.as_posix()
_COVERED = ("corpus", "communication", "quality", "sft")  # the columns of the token coverage
_AXES = {"x": "log2_entries", "y_label": "share of tokens"}
_SPLIT_DESCRIPTIONS = {"test": "Held-out windows of token ids", "train": "The first windows of the corpus"}


def pipeline(params: Params) -> dict[str, dict[str, Any]]:
    """Our items in each top-level block, by name."""
    stages = dict(_stanzas(params))
    covered = [name for name in _COVERED[:-1] if getattr(params, name)]
    coverage = {**_AXES, "y": {layout.COVERAGE.as_posix(): covered}}
    return {
        "vars": {},
        "artifacts": dict(_artifacts(kind for _, kind, _ in params.sections())),
        "plots": {COVERAGE_PLOT: coverage} if covered else {},
        "stages": stages,
    }


def _stanzas(params: Params) -> Iterator[tuple[str, Stanza]]:
    yield (
        "check",
        {
            "cmd": "python -m stages.check",
            # A file that the user puts into an output changes no dep, yet DVC would delete it.
            "always_changed": True,
            "outs": [{_CHECKED: {"cache": False}}, {layout.IGNORED.as_posix(): {"persist": True}}],
        },
    )
    if any(each.path.is_relative_to(layout.DEMO) for each in params.inputs()):
        yield "demo", _body(Stage(name="demo", outs=(layout.DEMO.as_posix(),)))
    for section, kind, entries in params.sections():
        for stage in kind.STAGES:
            if kind is HoldoutSettings:
                yield stage.name, _holdout(stage, entries[0])
            elif entries and entries[0].name is None:
                yield from _single(stage, entries[0])
            else:
                yield stage.name, _group(stage, section, kind, entries, params)
    if params.sources.names():
        yield "report", _report(params)


def _body(
    stage: Stage,
    *,
    name: str | None = None,
    words: str = "",
    deps: Sequence[str] = (),
    keys: Sequence[str] = (),
) -> Stanza:
    """`name` is the entry's, and `words` follow it in the command."""
    revision = [{revisions.project_file().as_posix(): [stage.name]}] * (stage.name in revisions.installed())
    metrics = layout.metrics_path(stage.name, name).as_posix()
    fixed = [dep.format(name=name) for dep in stage.deps]
    body = {
        "cmd": f"python -m stages.{stage.name}{f' {name}' if name else ''}{words}",
        "deps": list(dict.fromkeys([_CHECKED, f"stages/{stage.name}.py", *deps, *fixed])),
        "params": [*keys, *revision],
        "outs": [out.format(name=name) for out in stage.outs],
        "metrics": [{metrics: {"cache": False}}] * stage.has_metrics,
        "plots": [{path.format(name=name): {"cache": False, **how}} for path, how in stage.plots.items()],
    }
    return {key: value for key, value in body.items() if value}


def _dep(named: Input) -> str:
    return (replace(named, value=f"${{{named.key}}}") if named.is_written else named).path.as_posix()


def _deps(stage: Stage, entry: Entry) -> list[str]:
    inputs = entry.settings.inputs(entry, stage)
    deps = dict.fromkeys(_dep(each) for each in inputs)
    # Plain paths are sorted, so that a mapping in another order needs no sync.
    return [*sorted(deps, key=lambda dep: "" if "${" in dep else dep), *_held_out(stage, entry.params)]


def _held_out(stage: Stage, params: Params) -> list[str]:
    return [layout.HELD_OUT.as_posix()] if stage.trains and params.held_out else []


def _keys(stage: Stage, entry: Entry) -> list[str]:
    own = [f"{entry.key}.{key}" for key in _followed(stage, entry)] if stage.ignores else [entry.key]
    return [*stage.also_uses, *own]


def _followed(stage: Stage, entry: Entry) -> list[str]:
    """Of a stage that ignores some settings, the others. DVC can track only the keys that params.yaml has."""
    return sorted(entry.settings.model_fields_set - set(stage.ignores)) if stage.ignores else []


def _remarks(stage: Stage, entry: Entry) -> str:
    """DVC misses a dep or a key that leaves a stanza, so the command names those that come and go."""
    inputs = entry.settings.inputs(entry, stage)
    words = [each.key for each in inputs if each.role == "artifact" and not each.is_written]
    words += ["held_out"] if _held_out(stage, entry.params) else []
    return _options([*entry.settings.remarks(entry, stage), *_followed(stage, entry), *words])


def _options(words: Iterable[str]) -> str:
    return "".join(f" --{word}" for word in words)


def _single(stage: Stage, entry: Entry) -> Iterator[tuple[str, Stanza]]:
    deps, words = _deps(stage, entry), _remarks(stage, entry)
    if stage.ordered:
        # In the command DVC spells the mapping out, in its order.
        names = _options(getattr(entry.settings, stage.ordered))
        words = words.replace(names, f" ${{{entry.key}.{stage.ordered}}}", 1)
    yield stage.name, _body(stage, words=words, deps=deps, keys=_keys(stage, entry))


def _group(stage: Stage, section: str, kind: type[Kind], entries: list[Entry], params: Params) -> Stanza:
    needs = {
        str(entry.name): {
            "deps": _deps(stage, entry),
            "keys": _keys(stage, entry),
            "words": [_remarks(stage, entry)],
        }
        for entry in entries
    }
    relative = [
        {part: [_relative(word, section, name) for word in words] for part, words in need.items()}
        for name, need in needs.items()
    ]
    shared = dict(relative[0]) if entries else _ready_for_an_entry(stage, section, kind, params)
    foreach: Any = f"${{{section}}}"
    if differing := [part for part in shared if any(each[part] != shared[part] for each in relative)]:
        # DVC can't expand a list into deps, so entries that differ are listed. The shorter repeat a value.
        foreach = {name: {} for name in sorted(needs)}
        for part in shared:
            if part in differing or "${item." in str(shared[part]):
                longest = max(len(need[part]) for need in needs.values())
                shared[part] = [f"${{item.{part}[{index}]}}" for index in range(longest)]
                for name, need in needs.items():
                    foreach[name][part] = (need[part] + (need[part][:1] or [_CHECKED]) * longest)[:longest]
    words = "".join(shared["words"])
    return {
        "foreach": foreach,
        "do": _body(stage, name="${key}", words=words, deps=shared["deps"], keys=shared["keys"]),
    }


def _ready_for_an_entry(stage: Stage, section: str, kind: type[Kind], params: Params) -> dict[str, list[str]]:
    """What an empty section will need for an entry that writes out the sources and paths that it reads."""
    usual = [
        key for key in stage.reads if key in kind.model_fields and kind.model_fields[key].annotation is str
    ]
    deps = [_dep(Input(f"item.{key}", "", stage.reads[key], is_written=True)) for key in usual]
    held_out = _held_out(stage, params)
    return {
        "deps": deps + held_out,
        "keys": [f"{section}.${{key}}"],
        "words": [" --held_out"] if held_out else [],
    }


def _relative(word: str, section: str, name: str) -> str:
    """${shards.web.source} -> ${item.source}, and shards.web -> shards.${key}"""
    if f"{word}.".startswith(f"{section}.{name}."):
        return word.replace(f"{section}.{name}", f"{section}.${{key}}", 1)
    return word.replace(f"${{{section}.{name}.", "${item.")


def _holdout(stage: Stage, entry: Entry) -> Stanza:
    """Two stages, since the train split reads `corpus.test_split`: the other's output, or the user's file."""
    (test_split,) = (entry.params.corpus or CorpusSettings()).named_by("corpus", "test_split", "split")
    rows = "holdout.${key}_rows" if len(entry.settings.model_fields_set) == len(SPLITS) else "holdout"
    deps = [*_deps(stage, entry), "${item.after}"]
    body = _body(stage, name="${key}", words=_remarks(stage, entry), deps=deps, keys=["windows", rows])
    return {"foreach": {"test": {"after": _CHECKED}, "train": {"after": _dep(test_split)}}, "do": body}


def _report(params: Params) -> Stanza:
    outputs = params.outputs()
    folders = [layout.CARDS] + [layout.ORIGINS] * any(each.origins for each in outputs)
    deps, keys, covered = [folder.as_posix() for folder in folders], [], []
    for section, kind, entries in params.sections():
        reported = kind.PRODUCT.reported if kind.PRODUCT else "no"
        if reported == "settings":
            keys.append(section)
            covered.append(section)
        for entry in sorted(entries, key=lambda entry: entry.key) if reported == "files" else []:
            deps += [_dep(each) for each in entry.inputs() if each.role in ("tokenizer", "split", "artifact")]
            covered.append(entry.key)
            made = entry.settings.outputs(entry)
            deps += [path.as_posix() for output in made for path in (output.path, output.metrics)]
            keys += [other for stage in kind.STAGES for other in stage.also_uses]
            keys += [each.key for each in entry.inputs() if each.is_written and each.key.startswith(section)]
    plot = {"title": "Token coverage of sft", **_AXES, "y": "sft"} if params.sft else _AXES
    stage = Stage(name="report", outs=(layout.REPORT.as_posix(),), plots={layout.COVERAGE.as_posix(): plot})
    return _body(stage, words=_options(covered), deps=deps, keys=list(dict.fromkeys(keys)))


def artifact_paths() -> dict[str, str]:
    """Of every artifact that we may have written into dvc.yaml."""
    kinds = [Kind]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return {name: artifact["path"] for name, artifact in _artifacts(kinds)}


def _artifacts(kinds: Iterable[type[Kind]]) -> Iterator[tuple[str, dict[str, str]]]:
    """What colleagues come for, by the names that `dvc artifacts get` takes."""

    def artifact(path: Path, kind: str, description: str) -> dict[str, str]:
        return {"path": path.as_posix(), "type": kind, "desc": description}

    for kind in kinds:
        if kind is HoldoutSettings:
            for split, path in SPLITS.items():
                yield f"{split}-split", artifact(path, "dataset", _SPLIT_DESCRIPTIONS[split])
        elif kind.PRODUCT and kind.PRODUCT.description:
            path = Path(kind.STAGES[-1].outs[0].format(name=""))
            label = "tokenizer" if kind.PRODUCT.reader in ("tokenizer", "bundle") else "dataset"
            yield kind.STAGES[-1].name.replace("_", "-"), artifact(path, label, kind.PRODUCT.description)


def stage_names(params: Params) -> set[str]:
    """Our stages as DVC names them, with each `foreach` spelled out."""
    names = {name for name, stanza in _stanzas(params) if "foreach" not in stanza}
    names |= {output.stage for output in params.outputs()}
    names |= {
        f"{stage.name}@{entry.name}"
        for entry in params.entries()
        if entry.name
        for stage in entry.settings.STAGES
    }
    return names


def output_paths(params: Params) -> dict[str, list[Path]]:
    """List what DVC deletes before it runs each of our stages, by the stage's name."""
    stanzas, paths = dict(_stanzas(params)), {}
    for name in sorted(stage_names(params)):
        group, _, key = name.partition("@")
        body = stanzas[group].get("do", stanzas[group])
        outs = [out for part in ("outs", "metrics", "plots") for out in body.get(part, [])]
        spelled = (out if isinstance(out, str) else next(iter(out)) for out in outs)
        paths[name] = [Path(out.replace("${key}", key)) for out in spelled]
    return paths
