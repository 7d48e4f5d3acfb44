"""Write an export's README.md: how to load it, what it holds, and all that it was made from.

The facts come from params.yaml and the metrics, not from the data. So they are true only of an output that is
up to date, and `refuse_stale` checks that first.
"""

import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.core.files import read_json
from corpusmill.project.lock import read_lock
from corpusmill.settings.params import Output

DATA = "data"  # the folder of the parquet files


class _Code(str):
    """A cell with a name that the user or the Hub chose."""


def lineage(output: Output) -> list[Output]:
    """List the output, the held-out text, and all that they come from, in the order of params.yaml."""
    outputs = output.entry.params.outputs()
    pending = [output, *(each for each in outputs if each.reader == "held_out")]
    found = {each.name for each in pending}
    while pending:
        entry = pending.pop().entry
        paths = [each.path for each in entry.inputs()]
        read = [each for each in outputs if any(path.is_relative_to(each.path) for path in paths)]
        pending += [each for each in read if each.name not in found]
        found |= {each.name for each in read}
    return [each for each in outputs if each.name in found]


def refuse_stale(outputs: Iterable[Output]) -> None:
    """Stop if dvc.lock shows a change since the build, as the card would then be untrue."""
    runs = read_lock()
    written = {path: md5 for run in runs.values() for path, md5 in run.outs.items()}
    for output in outputs:
        entry = output.entry
        for stage in entry.settings.STAGES:
            if not (run := runs.get(f"{stage.name}@{entry.name}" if entry.name else stage.name)):
                continue
            changed = [change.key for change in run.changes(entry.params)]
            changed += [path.as_posix() for path, md5 in run.deps.items() if written.get(path, md5) != md5]
            # A chat set from before the section was added still has the held-out text.
            if stage.trains and bool(entry.params.held_out) != (layout.HELD_OUT in run.deps):
                changed.append("held_out")
            if changed:
                raise CorpusmillError(
                    f"{changed[0]} has changed since {output.path.as_posix()} was built. Run `dvc repro`."
                )


def card_text(
    name: str, summary: str, rows: Mapping[str, int], columns: Mapping[str, str], made_from: Sequence[Output]
) -> str:
    """Write the card. `rows` counts each split, and `columns` says what each column holds."""
    files = [{"split": split, "path": f"{DATA}/{split}-*"} for split in rows]
    header = {
        "pretty_name": name,
        "task_categories": ["text-generation"],
        "tags": ["corpusmill"],
        "configs": [{"config_name": "default", "data_files": files}],
    }
    metrics = {output.entry.key: read_json(output.metrics) for output in made_from}
    sources = {each.entry.key: metrics[each.entry.key] for each in made_from if each.reader == "snapshot"}
    chat_sets = {each.entry.key: metrics[each.entry.key] for each in made_from if each.reader == "sft"}
    tokenizers = {key: one for key, one in metrics.items() if key.startswith(("pretrained.", "tokenizer"))}
    parts = [
        f"---\n{_yaml(header)}---",
        f"# {name}",
        summary,
        _table(["Split", "Rows"], rows.items()),
        _table(["Column", "Holds"], ((_Code(column), meaning) for column, meaning in columns.items())),
        "## Sources",
        "The text belongs to its authors, and each source keeps its own licence and terms.",
        _table(
            ["Source", "From", "Commit", "Read", "Kept", "Dropped"], starmap(_source_row, sources.items())
        ),
        *(part for key, found in sources.items() if "unit" in found for part in _shares(key, found)),
        *_classifiers(sources),
        *_chat_counts(chat_sets),
        *_tokenizers(tokenizers),
        "## Settings",
        "From the project's `params.yaml`, with the defaults written out.",
        _fenced(_yaml(_settings_of(made_from))),
    ]
    return "\n\n".join(parts) + "\n"


def _settings_of(outputs: Iterable[Output]) -> dict[str, Any]:
    """Return the outputs' part of params.yaml, with defaults written out and absolute paths cut short."""
    tree: dict[str, Any] = {}
    for entry in (output.entry for output in outputs):
        *parents, last = entry.key.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        values = entry.params.held_out if entry.key == "held_out" else entry.settings.model_dump(mode="json")
        section[last] = _portable(values, {each.value for each in entry.inputs() if each.path.is_absolute()})
    return tree


def _portable(value: Any, paths: set[str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _portable(inner, paths) for key, inner in value.items()}
    if isinstance(value, list):
        return [_portable(inner, paths) for inner in value]
    return layout.portable(Path(value)) if isinstance(value, str) and value in paths else value


def _source_row(key: str, metrics: Mapping[str, Any]) -> list[Any]:
    # Only inputs that gave it text are named, and not a filter's examples or a benchmark to keep out.
    # A mix is the one kind of source whose metrics have a `unit`.
    origin = ", ".join(metrics["sources"]) if "unit" in metrics else metrics.get("source", metrics["dataset"])
    if commit := metrics.get("commit", ""):
        origin += "".join(f", {part} {metrics[part]}" for part in ("config", "split") if metrics.get(part))
    return [_Code(key), _Code(origin), _Code(commit), *_counts(metrics)]


def _counts(metrics: Mapping[str, Any]) -> list[Any]:
    dropped = ", ".join(f"{reason} {count:,}" for reason, count in metrics["dropped"].items())
    return [metrics["read"], metrics["kept"], _Code(dropped)]


def _shares(key: str, mix: Mapping[str, Any]) -> list[str]:
    unit = mix["unit"]
    rows = (
        [_Code(name), each["documents"], each[unit], f"{each['share']:.1%}", f"{each['passes']:.2f}"]
        for name, each in mix["sources"].items()
    )
    return [f"`{key}` mixes:", _table(["Source", "Documents", unit.title(), "Share", "Passes"], rows)]


def _classifiers(sources: Mapping[str, Any]) -> Iterable[str]:
    for key, metrics in sources.items():
        if "commit" in (scorer := metrics.get("scorer", {})):
            yield f"`{key}` was scored by {_cell(_Code(scorer['model']))} at `{scorer['commit']}`."


def _chat_counts(sets: Mapping[str, Any]) -> Iterable[str]:
    for key, metrics in sets.items():
        yield f"`{key}` takes:"
        rows = ([_Code(name), *_counts(each)] for name, each in metrics["sources"].items())
        yield _table(["Source", "Read", "Kept", "Dropped"], rows)


def _tokenizers(tokenizers: Mapping[str, Any]) -> Iterable[str]:
    if tokenizers:
        yield "## Tokenizers"
        rows = (
            [_Code(key), _Code(each.get("repo", "")), _Code(each.get("commit", "")), each["vocab_size"]]
            for key, each in tokenizers.items()
        )
        yield _table(["Tokenizer", "From", "Commit", "Entries"], rows)


def _table(heads: list[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = [heads, ["---"] * len(heads), *(map(_cell, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, _Code) and value:
        return "`{}`".format(" ".join(printable(value).split()).replace("`", "'").replace("|", r"\|"))
    return f"{value:,}" if isinstance(value, int) else str(value)


def _fenced(text: str) -> str:
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{fence}yaml\n{text}{fence}"


def _yaml(value: Any) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.version, yaml.width = (1, 1), 120  # as the Hub reads it, so a name such as `no` is quoted
    yaml.dump(value, text)
    return text.getvalue().partition("---\n")[2]
