"""The Hub's own parquet copy of a dataset, on the branch refs/convert/parquet.

It has no card, so `datasets` would join all its configs into one. It is known by its layout, not by the
branch's name, which `corpusmill pin` replaces with a commit.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

# CONFIG/SPLIT/0000.parquet. A split of over 10,000 files continues in SPLIT-part1, and so on.
_PATH = re.compile(r"(?P<config>[^/]+)/(?P<split>[^/]+?)(-part\d+)?/\d{4,}\.parquet")
PARTIAL = "partial-"  # before a split of which only the first 5 GB were converted


def converted_files(paths: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """The paths of each config and split, or nothing if these are not the files of a conversion."""
    configs: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        if found := _PATH.fullmatch(path):
            configs[found["config"]][found["split"]].append(path)
        elif not path.startswith(".") and not path.endswith(".duckdb"):  # the viewer's search index
            return {}
    return {config: dict(splits) for config, splits in sorted(configs.items())}
