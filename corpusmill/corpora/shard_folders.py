"""Open a folder of shards, in any format, as ids that stay on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill.core.files import check_version, read_json
from corpusmill.corpora.shard_formats import FORMATS, ShardFormat
from corpusmill.corpora.stored import Joined

FORMAT_VERSION = 1
MANIFEST = "shards.json"


@dataclass(frozen=True)
class Shards:
    manifest: dict[str, Any]
    format: ShardFormat
    splits: dict[str, Joined]  # `train`, and `val` if there is one
    held_out: dict[str, Joined]  # by source


def open_shards(folder: Path) -> Shards:
    """Damaged files or a damaged manifest raise `OSError`, `ValueError`, `KeyError` or `TypeError`."""
    manifest = read_json(folder / MANIFEST)
    check_version(folder, manifest["format_version"], FORMAT_VERSION)
    format, dtype = FORMATS[manifest["format"]], np.dtype(manifest["dtype"]).newbyteorder("<")

    def opened(parts: dict[str, Any]) -> dict[str, Joined]:
        return {name: format.read(folder, parts[name]["files"], dtype) for name in sorted(parts)}

    return Shards(manifest, format, opened(manifest["splits"]), opened(manifest.get("held_out", {})))
