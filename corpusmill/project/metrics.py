"""Choose what the files in metrics/ hold: counts and scores, which `dvc metrics diff` shows side by side.

A builder returns all that it knows of its output. What is left out here has another home. Hashes and lists of
files are in the output's manifest, in its origins or in dvc.lock, and settings are in params.yaml.
"""

from collections.abc import Mapping
from typing import Any

_OF_A_SNAPSHOT = {
    *("format_version", "pieces", "length_histogram", "score_histogram", "listed"),
    *("columns", "decontaminated_against", "seed", "shuffle_buffer"),
}
_OF_A_CHAT_SET = {"template", "block_size", "kind", "loss", "split_by", "seed"}
# The top-level keys that each stage leaves out.
_LEFT_OUT = {
    **dict.fromkeys(("fetch", "ingest", "curate", "custom", "selected", "mix"), _OF_A_SNAPSHOT),
    **dict.fromkeys(("sft", "chat_sets"), _OF_A_CHAT_SET),
    "quality": {"shuffle", "seed"},
    "shards": {"format_version", "sha256", "format", "dtype", "source", "delimiter_id", "template"},
}


def counts_only(record: Mapping[str, Any], stage: str) -> dict[str, Any]:
    """Return a stage's record without its hashes, its lists of files and its copies of settings."""
    left_out = _LEFT_OUT.get(stage, ())
    return _without_hashes_and_files({key: value for key, value in record.items() if key not in left_out})


def _without_hashes_and_files(record: Mapping[str, Any]) -> dict[str, Any]:
    """Go by each value's type too, since a source or a reason for dropping may have any name."""
    kept = {}
    for key, value in record.items():
        is_hash = isinstance(value, str) and key.endswith("sha256")
        is_file_list = isinstance(value, list) and key.endswith("files")
        if not (is_hash or is_file_list):
            kept[key] = _without_hashes_and_files(value) if isinstance(value, Mapping) else value
    return kept
