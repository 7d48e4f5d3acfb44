"""The reading options in a dataset's card, such as a CSV's column names, as our own."""

import csv
from dataclasses import fields, replace
from typing import Any

from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.sources.options import ReadOptions

_SEPARATORS = {"line": "\n", "paragraph": "\n\n"}
# Those that decide which rows and cells a file has. The rest are about types and speed.
_FOLLOWED = {"encoding": "encoding", "names": "header", "sep": "delimiter", "field": "rows_field"}
_NOT_FOLLOWED = (
    *("skiprows", "skipfooter", "nrows", "comment", "filters"),
    *("quotechar", "escapechar", "doublequote", "lineterminator", "dialect"),
)


def card_options(config: Any) -> dict[str, Any]:
    """What a builder's config of `datasets` says about reading, as plain values."""
    defaults = {field.name: field.default for field in fields(config)}
    changed = [name for name, default in defaults.items() if getattr(config, name) != default]
    options = {name: getattr(config, name) for name in changed if name in _FOLLOWED}
    options |= {name: str(getattr(config, name)) for name in changed if name in _NOT_FOLLOWED}
    # A header that is there but is to be replaced, or is absent with no names given, or is further down.
    if "header" in changed and config.header != (None if config.names else 0):
        options["header"] = str(config.header)
    if "quoting" in changed:
        options["quoting"] = "none" if config.quoting == csv.QUOTE_NONE else "double"
    return options | ({"sample_by": config.sample_by} if "sample_by" in defaults else {})


def with_card_options(options: ReadOptions, card: dict[str, Any]) -> ReadOptions:
    """A setting that the user gave wins over the card."""
    if ignored := [f"{name}: {value}" for name, value in card.items() if name in (*_NOT_FOLLOWED, "header")]:
        warn(
            f"{options.setting}: its card has options that are not followed ({', '.join(ignored)}). "
            "Check the documents with `corpusmill show`, or use `revision: refs/convert/parquet`."
        )
    if options.separator is None and options.section_chars is None and options.format == "auto":
        options = replace(options, separator=_SEPARATORS.get(card.get("sample_by", "")))
    if options.quoting == "auto":
        options = replace(options, quoting=card.get("quoting", "auto"))
    given = {ours: card[name] for name, ours in _FOLLOWED.items() if name in card}
    if given.get("delimiter") == r"\t":  # as YAML's single quotes leave it; pandas takes it for a pattern
        given["delimiter"] = "\t"
    try:
        "a".encode(options.encoding or str(given.get("encoding", "utf-8")))
    except (LookupError, ValueError):
        raise CorpusmillError(
            f"params.yaml: {options.setting}: its card names the encoding {given['encoding']!r}, which is "
            f"not known. Set {options.setting}.encoding."
        ) from None
    if len(given.get("delimiter", ",")) != 1 and not options.delimiter:
        raise CorpusmillError(
            f"params.yaml: {options.setting}: its card separates cells by {given['delimiter']!r}, and only "
            f"one character can. Use `revision: refs/convert/parquet`, or set {options.setting}.delimiter."
        )
    return replace(options, **{name: value for name, value in given.items() if not getattr(options, name)})
