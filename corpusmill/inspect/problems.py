"""List a build's problems for the report, each with the setting that mends it.

What the user's own filters drop is no problem. Nor is junk that a later step removes, so only the text that
reaches a mix or an artifact is searched.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.documents import join_documents
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.curate.step import with_field
from corpusmill.inspect.documents import spread_pieces
from corpusmill.inspect.flow import Node
from corpusmill.inspect.profile_facts import as_yaml, profile_of
from corpusmill.inspect.report_facts import Facts, drops_in
from corpusmill.project.losses import losses_of
from corpusmill.readers.omissions import OMISSIONS
from corpusmill.readers.sample import thinned
from corpusmill.settings.params import Output

_MOST_SEARCHED = 4  # sources, which share the two budgets below
_READ_BYTES, _SAMPLE_BYTES = 40 << 20, 4 << 20
_DOCUMENT_CHARS = 20_000  # so that one book does not take all of a sample
_CUT_SHORT = ("too_long", "no_target_in_block", "truncated", "chats ended at their last whole answer")


@dataclass(frozen=True)
class Problem:
    """What is wrong with one output, and how to mend it."""

    output: str
    summary: str
    setting: str | None = None  # in YAML
    advice: str = ""  # where no one value does it
    example: str | None = None


@dataclass(frozen=True)
class Problems:
    """The problems, and the sources whose text was searched for them."""

    lost: list[Problem]
    left: dict[str, list[Problem]]  # by source; each setting goes in a curated source
    sampled: dict[str, int]  # documents, by source
    not_searched: int  # sources


def problems_of(facts: Facts, nodes: Mapping[str, Node]) -> Problems:
    """Find what the build lost, and what is left in the sources that it takes the most from."""
    lost = [each for name, output in facts.outputs.items() for each in _losses(output, facts.metrics[name])]
    taken, deduplicated = Counter[str](), set[str]()
    for key, node in nodes.items():
        if node.kind in ("artifact", "mixed"):
            taken.update({each: round(size) for each, size in node.inputs.items()})
            if any("dup" in reason for reason in drops_in(facts.metrics[key])):
                deduplicated.update(node.inputs)
    if not taken:  # Then it is the last sources that the user will go on with.
        read = {each for node in nodes.values() for each in node.inputs}
        taken.update({key: round(node.size) for key, node in nodes.items() if key not in read})
    keys = [key for key, _ in (+taken).most_common() if nodes[key].kind not in ("artifact", "mixed")]
    left, sampled = {}, {}
    for key in (searched := keys[:_MOST_SEARCHED]):
        sample = _sample(facts.sources[name := nodes[key].name], len(searched))
        sampled[name] = len(sample)
        # Languages are left out, or the page would depend on whether their optional detector is installed.
        left[name] = [
            Problem(
                key, each.summary, as_yaml(each.setting), example=each.example.text if each.example else None
            )
            for each in profile_of([sample], in_full=False).problems
            if each.kind != "copies" or key not in deduplicated
        ]
    return Problems(lost, left, sampled, len(keys) - len(searched))


def _losses(output: Output, metrics: Mapping[str, Any]) -> Iterator[Problem]:
    for reason, count in sorted(losses_of(output, metrics).items()):
        places = metrics.get("listed", {}).get(reason, [])
        if reason in _CUT_SHORT and output.reader == "sft":
            setting = f"{output.entry.key}.block_size: {2 * metrics['block_size']}"
            yield Problem(output.name, f"{count:,} too long for a block ({reason}).", setting)
        elif reason in OMISSIONS and output.reader == "snapshot":
            advice = "Mend the rows." if reason == "bad_row" else ""
            yield Problem(
                output.name, f"{count:,} {OMISSIONS[reason]}.", None, advice, next(iter(places), None)
            )
        else:
            advice = "corpusmill's docs/reference/chat.md explains each reason for a chat."
            if reason.startswith("where_"):
                advice = "Write plain numbers in that column, as in 1200.5."
            elif reason.startswith("template_") and output.reader == "sft":
                advice = "`calls: as_text` and `reasoning: as_text` keep what the template has no form for."
            elif reason == "no_tokens":
                advice = "Set `tokenizer` to one that has tokens for their script."
            yield Problem(output.name, f"{count:,} left out as {reason}.", advice=advice)


def _sample(source: Snapshot, parts: int) -> pa.Table:
    """Draw random documents, for one of so many parts of the budgets."""
    pieces, tables = spread_pieces(source, _READ_BYTES // parts), []
    for table in map(Piece.read, pieces):
        heads = with_field(table, "text", pc.utf8_slice_codeunits(table["text"], 0, _DOCUMENT_CHARS))
        tables.append(thinned(heads, _SAMPLE_BYTES / parts / len(pieces)))
    return join_documents(tables)
