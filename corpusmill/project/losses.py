"""Tell a loss from a drop that the user asked for, for the summary of a build and for the report."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from corpusmill.core.files import read_json
from corpusmill.matching.held_out import BENCHMARK_REASON, REASONS
from corpusmill.settings.params import Output

# Every drop in these sections is the work of a rule that the user chose.
_FILTERS = ("sources.curated", "sources.custom", "sources.selected")
# Reasons for a drop that lose nothing. Any other reason is shown, so that a new one can't go unnoticed.
_HARMLESS_DROPS = {
    *(*REASONS.values(), "copy_of_validation", "dup_of_test", "near_test"),
    *("past_max_documents", "past_train_tokens", "not_sampled", "too_short"),
    *("duplicate", "exact_duplicate", "near_duplicate", "dup_internal", "repeated_message"),
    *("blank", "empty_file", "not_a_page", "http_error", "no_main_text"),
    *("joined_into_chat", "other_branch", "rejected_answer"),
    *("no_rejected_answer", "no_label"),  # A set of preferences takes only those of its sources' chats.
}
# What is noted of a row that was kept only in part, and of a file whose text could not be read.
_NOTED_LOSSES = (
    *("pdf_with_unread_pages", "turns_left_out"),
    *(f"skipped_{kind}" for kind in ("unread_format", "html", "json", "markup", "table", "end_markers")),
)


def losses_of(output: Output, metrics: Mapping[str, Any]) -> Counter[str]:
    """Count the rows that faults, limits, templates, secrets or truncation took from an output."""
    lost: Counter[str] = Counter()
    if output.entry.section in _FILTERS or output.reader in ("tokenizer", "bundle", "metrics"):
        return lost
    for name, part in {"": metrics}.items() if "dropped" in metrics else metrics.get("sources", {}).items():
        dropped = Counter[str](part.get("dropped", {})) - _filtered_from(output, name)
        lost.update({reason: count for reason, count in dropped.items() if _is_loss(reason)})
        lost.update({note: part.get("noted", {}).get(note, 0) for note in _NOTED_LOSSES})
        # Chat sets count both kinds of cut as `truncated`, and only `drop_turns` notes the turns that went.
        ends_whole = "late_turns_dropped" in part.get("noted", {})
        lost["chats ended at their last whole answer" if ends_whole else "truncated"] += part.get(
            "truncated", 0
        )
    return +lost


def _filtered_from(output: Output, name: str) -> Counter[str]:
    """Return the drops of a chat set's source, which the set counts again, if they were a filter's."""
    source = output.entry.params.source(name) if output.reader == "sft" else None
    made = source.output() if source and source.section in _FILTERS else None
    return Counter(read_json(made.metrics)["dropped"] if made and made.metrics.is_file() else {})


def _is_loss(reason: str) -> bool:
    if reason.startswith("where_"):
        return reason.endswith("_not_a_number")
    return reason not in _HARMLESS_DROPS and not reason.startswith(BENCHMARK_REASON)
