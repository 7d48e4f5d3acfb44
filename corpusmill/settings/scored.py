"""Work out which text each scored set asks of which source, and which settings decide that.

Scored text comes from upstream sources alone: those that no selection or mix lies before. Selections and
mixes leave scored text out, so they have to run after it is chosen.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from corpusmill.core import layout
from corpusmill.settings.artifacts import SFTSettings, ShardSettings
from corpusmill.settings.base import Input, Kind, Product, Stage
from corpusmill.settings.sections import Sections
from corpusmill.settings.selected import SelectedSource
from corpusmill.settings.sources import CuratedSource, CustomSource

OWN_TEST = "own_test"  # the set that holds the rows of the user's own `corpus.test_split`

_FILTER_SURPLUS = 1.5  # for each step that follows the choice and may reject documents
_VALIDATION = ("validation", "validation_tokens", "validation_fraction", "split_by")


class SetAsideSettings(Kind):
    """The stage `set_aside`. It has no section, and serves those that have a test or validation split."""

    STAGES = (
        Stage(
            name="set_aside",
            deps=(layout.SET_ASIDE_RECORD.as_posix(),),
            outs=(layout.SET_ASIDE.as_posix(),),
            only_held_out=True,
        ),
    )
    PRODUCT = Product(name="set_aside", reader="set_aside")


@dataclass(frozen=True, kw_only=True)
class Request:
    """What one set asks of one upstream source."""

    set_name: str  # held_out, test, shards.NAME, sft or chat_sets.NAME
    source: str  # or a list's name
    root: str  # the local, remote or Hub source that it is made from, or the list of them
    place: str  # their paths or datasets
    setting: str  # the dotted key that asks
    role: Literal["benchmark", "held_out", "test", "validation"]
    # `prompts` and `chats` are asked for as a fraction. `all` and `auto` have no amount.
    unit: Literal["all", "auto", "documents", "rows", "tokens", "prompts", "chats"]
    amount: float = 1
    row_tokens: int = 0  # that a document needs to give a row
    surplus: float = 1  # the factor in `amount` for what later steps reject
    by_prompt: bool = False  # whether no chat set may train on these chats' prompts
    is_direct: bool = True  # whether the set reads this very source


def held_out_requests(params: Sections) -> list[Request]:
    """List what `held_out` asks for. Benchmarks come first, since no sample may take their text."""
    return [
        Request(
            set_name="held_out",
            source=name,
            root=(root := _root(params, name)),
            place=_place(params, root),
            setting=f"held_out.{name}",
            role="benchmark" if count is None else "held_out",
            unit="all" if count is None else "auto" if count == "auto" else "documents",
            amount=count if isinstance(count, int) else 1,
        )
        for name, count in sorted(params.held_out.items(), key=lambda pair: (pair[1] is not None, pair[0]))
    ]


def set_aside_requests(params: Sections) -> list[Request]:
    """List what the test split, the shards and the chat sets ask for."""
    return [request for name, settings in _sets(params).items() for request in _asked(params, name, settings)]


def has_own_test_split(params: Sections) -> bool:
    """Tell whether the corpus avoids a file of the user's, whose rows are then scored text too."""
    return bool(params.corpus and params.corpus.test_split != layout.TEST_SPLIT.as_posix())


def sets_text_aside(params: Sections) -> bool:
    """Tell whether the project has the stage `set_aside`."""
    return bool(_sets(params)) or has_own_test_split(params)


def set_aside_inputs(params: Sections) -> Iterator[Input]:
    """Yield what the stage `set_aside` reads."""
    named = [each for settings in _sets(params).values() for each in _sources_of(params, settings)]
    if downstream := downstream_sources(params):
        # A look-up could lead to a mix, and so to a cycle. With all that feeds one spelled out, an experiment
        # may point a set at any of these sources without a sync.
        names = {
            name for each in (*downstream, *(each.value for each in named)) for name in params.made_from(each)
        }
        known = {each.value: each.key for each in named}
        upstream = sorted(names.intersection(params.sources.names()).difference(downstream))
        named = [Input(known.get(name, "set_aside"), name, "source") for name in upstream] if named else []
    yield from named
    if params.corpus and params.windows and has_own_test_split(params):
        yield from params.corpus.named_by("test_split", "split")
        yield from params.windows.named_by("tokenizer", "tokenizer")


def set_aside_keys(params: Sections) -> list[str]:
    """List the keys of params.yaml that decide what is set aside. DVC can watch only those written out."""
    watched: list[tuple[Kind, tuple[str, ...]]] = []
    if params.windows and (params.holdout or has_own_test_split(params)):
        watched.append((params.windows, ("source", "seq_len")))
    watched += [(each, ("test_rows", "source", *_VALIDATION)) for each in _sets(params).values()]
    for name in downstream_sources(params) if _sets(params) else ():
        if step := params.sources.named(name):
            watched.append((step, ("source", "sources", "anneal", "keep")))
    return [
        f"{each.key}.{name}" for each, names in watched for name in names if name in each.model_fields_set
    ]


def set_aside_remark(params: Sections) -> str:
    """Return a hash of the stage's sets, keys and deps, since DVC misses one that leaves a stanza."""
    spelled = sorted(each.value for each in set_aside_inputs(params) if not each.is_written)
    chats = [sorted(each.sources) for each in _sets(params).values() if isinstance(each, SFTSettings)]
    words = [list(_sets(params)), set_aside_keys(params), spelled, chats, has_own_test_split(params)]
    return f"sets-{zlib.crc32(repr(words).encode()):08x}"


def validation_problems(params: Sections, settings: SFTSettings | ShardSettings) -> Iterator[str]:
    """Yield what keeps the source that `validation` names from being a set's validation text."""
    name, key = settings.validation, f"{settings.key}.validation"
    if name is None:
        return
    trained = [settings.source] if isinstance(settings, ShardSettings) else settings.sources
    if is_downstream(params, name):
        yield f"{key} names {name!r}, which comes from a selection or a mix. Name a source from before those."
    elif any(params.held_out.get(each, 0) is None for each in params.made_from(name)):
        yield f"{key} names {name!r}, which `held_out` makes a benchmark. Remove it from one of the two."
    elif any(name in params.made_from(each) for each in trained):
        yield f"{key} names {name!r}, which the set trains on. Name a source with other text."


def _sets(params: Sections) -> dict[str, Kind]:
    """Return the settings of each set that has scored text, or could get it from an experiment's `-S`."""
    sets: dict[str, Kind] = {"test": params.holdout} if params.holdout and params.windows else {}
    sets |= {"sft": params.sft} if params.sft else {}
    sets |= {f"chat_sets.{name}": each for name, each in sorted(params.chat_sets.items())}
    shards = sorted(params.shards.items())
    return sets | {f"shards.{name}": each for name, each in shards if each.model_fields_set & {*_VALIDATION}}


def _sources_of(params: Sections, settings: Kind) -> Iterator[Input]:
    if isinstance(settings, SFTSettings | ShardSettings):
        yield from settings.named_by("source" if isinstance(settings, ShardSettings) else "sources", "source")
        yield from settings.named_by("validation", "source")
    elif params.windows:
        yield from params.windows.named_by("source", "source")


def _asked(params: Sections, set_name: str, settings: Kind) -> Iterator[Request]:
    """Yield one set's request to each upstream source that it draws on."""
    unit: Literal["all", "rows", "tokens", "prompts", "chats"]
    amount: float
    row_tokens = 0
    if isinstance(settings, SFTSettings | ShardSettings) and settings.validation:
        sources, setting, unit, amount = [settings.validation], "validation", "all", 1
    elif isinstance(settings, SFTSettings):
        sources, setting, amount = (
            sorted(settings.sources),
            "validation_fraction",
            settings.validation_fraction,
        )
        unit = "prompts" if settings.split_by == "prompt" else "chats"
    elif isinstance(settings, ShardSettings):
        sources, setting, unit = [layout.source_name(settings.source)], "validation_tokens", "tokens"
        amount = settings.validation_tokens
    else:
        assert params.windows and params.holdout
        sources, setting, unit = [layout.source_name(params.windows.source)], "test_rows", "rows"
        amount, row_tokens = params.holdout.test_rows, params.windows.seq_len - 1
    shares, surpluses = defaultdict[str, float](float), defaultdict[str, float](float)
    for name, share, surplus in (each for source in sources for each in upstream_of(params, source)):
        shares[name] += share
        surpluses[name] = max(surpluses[name], surplus)
    for name in sorted(shares) if amount else ():
        # A later step rejects the same fraction of every part of a source, so a fraction needs no surplus.
        is_count = unit in ("rows", "tokens")
        yield Request(
            set_name=set_name,
            source=name,
            root=(root := _root(params, name)),
            place=_place(params, root),
            setting=f"{settings.key}.{setting}",
            role="test" if unit == "rows" else "validation",
            unit=unit,
            amount=math.ceil(round(amount * shares[name] * surpluses[name], 6)) if is_count else amount,
            row_tokens=row_tokens,
            surplus=surpluses[name],
            by_prompt=isinstance(settings, SFTSettings) and settings.split_by == "prompt",
            is_direct=name in sources,
        )


def is_mixed_by_tokens(params: Sections, name: str) -> bool:
    """Tell whether a mix in a source's lineage counts tokens. A change of unit also changes that mix."""
    lineage = params.made_from(name)
    return any(mix.tokenizer for each, mix in params.sources.mixed.items() if each in lineage)


def upstream_of(params: Sections, source: str | Sequence[str]) -> Iterator[tuple[str, float, float]]:
    """Yield the last upstream sources of a lineage, each with its share and the surplus that it needs.

    The upstream sources of a list count as one, so that they are sampled by their sizes.
    """
    upstream, downstream = _parted(params, source)
    parts = [[(upstream, 1.0, 1.0)]] if upstream else []
    parts += [list(_before_step(params, name)) for name in downstream]
    # The sizes of the parts are not known yet, so each is asked for enough to serve alone.
    for name, share, surplus in (each for part in parts for each in part):
        yield name, share / len(parts), surplus * len(parts)


def unscreened_in(params: Sections, source: str | Sequence[str]) -> Iterator[str]:
    """Yield those of `upstream_of` whose scored documents a source still has, as no step left them out."""
    upstream, downstream = _parted(params, source)
    if upstream:
        yield upstream
    for step in map(params.sources.named, downstream):
        if isinstance(step, CuratedSource | CustomSource):
            yield from unscreened_in(params, step.source)


def _parted(params: Sections, source: str | Sequence[str]) -> tuple[str, list[str]]:
    """Return the upstream sources in a `source` under one name, which may be empty, and the others."""
    names = layout.source_names(source)
    downstream = [name for name in names if is_downstream(params, name)]
    return layout.source_name([name for name in names if name not in downstream]), downstream


def _before_step(params: Sections, name: str) -> Iterator[tuple[str, float, float]]:
    step = params.sources.named(name)
    if isinstance(step, CuratedSource | CustomSource | SelectedSource):
        keep = step.likely_share if isinstance(step, SelectedSource) else 1
        for source, share, surplus in upstream_of(params, step.source):
            yield source, share, surplus * _FILTER_SURPLUS / keep
    else:
        mix = params.sources.mixed[name]
        phases = [(1 - mix.anneal.share if mix.anneal else 1, mix.sources)]
        phases += [(mix.anneal.share, mix.anneal.sources)] if mix.anneal else []
        for length, weights in phases:
            for parent in sorted(parent for parent in weights if weights[parent]):
                part = length * weights[parent] / math.fsum(weights.values())
                yield from (
                    (each, share * part, surplus) for each, share, surplus in upstream_of(params, parent)
                )


def downstream_sources(params: Sections) -> list[str]:
    """List the selections and mixes, and the sources that are made from them."""
    return sorted(name for name in params.sources.names() if is_downstream(params, name))


def is_downstream(params: Sections, name: str) -> bool:
    """Tell whether a source is a selection or a mix, or is made from one."""
    steps = {*params.sources.selected, *params.sources.mixed}
    return bool(steps and params.made_from(name) & steps)


def _root(params: Sections, name: str) -> str:
    """Return the local or Hub source of an upstream source, or the name of the list of them."""
    return layout.source_name(sorted(params.made_from(name) & params.sources.inputs()))


def _place(params: Sections, root: str) -> str:
    if len(names := layout.source_names(root)) > 1:
        return " + ".join(_place(params, name) for name in names)
    if root in params.sources.local:
        path = params.sources.local[root].path
        return path if isinstance(path, str) else " + ".join(path)
    if root in params.sources.remote:
        return params.sources.remote[root].place
    return params.sources.hub[root].dataset
