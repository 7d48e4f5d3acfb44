"""Give the test split, a shard set or a chat set the documents that it is scored on, after its own steps."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.chat.chat import prompts_of
from corpusmill.core import layout
from corpusmill.core.arrays import text_hashes, to_arrow, to_numpy
from corpusmill.core.documents import Tally, join_documents
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import Snapshot, in_memory, open_snapshot
from corpusmill.curate.companion import SET_ASIDE_AS, UPSTREAM, row_keys, scored_part
from corpusmill.matching.held_out import REASONS, HeldOut
from corpusmill.matching.leaks import Likeness
from corpusmill.matching.ngrams import Hashes
from corpusmill.settings.artifacts import SFTSettings
from corpusmill.settings.params import Params
from corpusmill.settings.scored import is_mixed_by_tokens, upstream_of
from corpusmill.tokens.tokenizer import Tokenizer


def validation_text(
    set_name: str, source: Snapshot, params: Params, scored: HeldOut, tokenizer: Tokenizer | None = None
) -> Snapshot:
    """Return the documents of a set, such as `test`, as they come out of the steps that make `source`.

    They are in the set's order, and the sources of a mix take turns by their shares for as long as they last.
    `tokenizer` measures those shares where the mix counts tokens. A benchmark is never among them.
    """
    names = [name for name in scored.sets.get(set_name, ()) if not _is_benchmark(set_name, name, params)]
    tables = (
        list(_documents_of(scored_part(source, params, scored, set_name), set_name, names)) if names else []
    )
    if tables:
        shares = defaultdict[str, float](float)
        for name, share, _ in upstream_of(params, source.name):
            shares[name] += share
        unit = tokenizer if is_mixed_by_tokens(params, source.name) else None
        tables = [_in_turns(_once_each(join_documents(tables)), shares, unit)]
    found = in_memory(source.name, tables)
    return replace(found, manifest=found.manifest | {"set": set_name})


@dataclass(frozen=True)
class ValidationChats:
    """What a chat set validates on, and the prompts that it must not train on."""

    sources: Mapping[str, Snapshot]
    prompts: Hashes  # of the validation chats of all the sets that are split by prompt


def validation_chats(
    settings: SFTSettings, sources: Mapping[str, Snapshot], params: Params, scored: HeldOut
) -> ValidationChats:
    """Find the validation chats of each of a set's sources, or of the source that `validation` names."""
    if settings.validation:
        sources = {settings.validation: open_snapshot(layout.SET_ASIDE / settings.key / settings.validation)}
    prompts = [np.zeros(0, np.uint64)]
    for piece in (piece for each in scored.scored if each.manifest.get("by_prompt") for piece in each.pieces):
        prompts.append(text_hashes(prompts_of(piece.read(["turns"])["turns"]).drop_null()))
    chats = {name: validation_text(settings.key, source, params, scored) for name, source in sources.items()}
    return ValidationChats(chats, np.concatenate(prompts))


def held_out_text(source: Snapshot, params: Params, scored: HeldOut) -> dict[str, Snapshot]:
    """Return each source of `held_out`. One that is cleaned on its way to `source` comes as cleaned."""
    steps = params.made_from(source.name) & {*params.sources.curated, *params.sources.custom}
    exposed = {each for name in steps for each in params.made_from(name)}
    if not (names := [name for name in scored.snapshots if exposed & params.made_from(name)]):
        return scored.snapshots
    part = scored_part(source, params, scored, "held_out")
    return scored.snapshots | {
        name: in_memory(name, _documents_of(part, "held_out", [name])) for name in names
    }


def _documents_of(part: Snapshot, set_name: str, sources: list[str]) -> Iterator[pa.Table]:
    """Yield the documents of a scored part that one set has from these sources."""
    labels = {f"{set_name}/{name}" for name in sources}
    for piece in part.pieces:
        table = piece.read()
        if rows := [row for row, label in enumerate(table[SET_ASIDE_AS].to_pylist()) if label in labels]:
            yield table.take(to_arrow(rows))


def count_as_used(tally: Tally, documents: int) -> None:
    """Take a set's own validation documents out of the counts of those that were left out of its source."""
    reason = REASONS[Likeness.SAME]
    documents = min(documents, tally.dropped[reason])
    tally.read -= documents
    tally.drop(reason, -documents)


def set_aside_missed(setting: str, wanted: int, reached: int, unit: str) -> CorpusmillError:
    """Return the error for set-aside documents that give less than a setting asks for."""
    return CorpusmillError(
        f"params.yaml: {setting} is {wanted}, but the documents that are set aside for it ran out at "
        f"{reached} {unit}. Lower {setting}, or give it more text. To choose them anew, delete their lines "
        "from set_aside.json, and build again."
    )


def _is_benchmark(set_name: str, source: str, params: Params) -> bool:
    return set_name == "held_out" and params.held_out[source] is None


def _once_each(table: pa.Table) -> pa.Table:
    """Drop the repeats of documents that reached a mix by two ways, or that are held out under two names."""
    firsts: dict[object, int] = {}
    for row, key in enumerate(row_keys(table, ["file", "line", "text"])):
        firsts.setdefault(key, row)
    return table.take(to_arrow(list(firsts.values())))


def _in_turns(table: pa.Table, shares: dict[str, float], tokenizer: Tokenizer | None) -> pa.Table:
    """Order documents as a mix does: the middle of each goes where its source is due to reach it."""
    if len(shares) == 1:
        return table
    texts, sources = table["text"], np.array(table[UPSTREAM].to_pylist())
    sizes = tokenizer.encode(texts).lengths + 1 if tokenizer else to_numpy(pc.binary_length(texts))
    due = np.zeros(len(table))
    for name, share in shares.items():
        own = sizes[sources == name]
        due[sources == name] = (np.cumsum(own) - own / 2) / share
    return table.take(to_arrow(np.argsort(due, kind="stable")))
