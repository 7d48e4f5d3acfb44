"""Run the parallel stages in the current project, each with a slow first piece.

Given a folder, each task notes there that it ran. The worker that has done the third piece of each kind of
work in `KILLED` kills itself, once. Further arguments choose stages.
Each file that `ingest` reads here is printed.
"""

import itertools
import os
import runpy
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from corpusmill.core import parallel, snapshots
from corpusmill.core.cluster import sharing
from corpusmill.readers import cluster, gathering, groups

STAGES = [
    *(
        "curate clean",
        "ingest crawl",
        "ingest packed",
        "ingest private",
        "held_out",
        "curate web",
        "set_aside",
        "score best",
        "selected best",
        "custom loud",
        "mix blend",
        "tokenizer",
        "score picked",
        "selected picked",
        "vocab_bundle",
        "holdout test",
        "holdout train",
    ),
    *("corpus", "communication", "quality", "sft", "shards pretrain"),
]
# Work that parks its result, that reads what another parked, and that writes an output.
KILLED = {"_outlined_batches", "_finish", "_write_piece"}


def disturbed(function, graves, number, numbered):
    index, piece = numbered
    if index == 0 and (graves or parallel.worker_count() > 1):
        time.sleep(0.03)
    result = function(piece)
    if graves:
        with Path(graves, "tasks.txt").open("a") as log:
            log.write(f"{number}/{index}\n")
        kind = getattr(function, "func", type(function)).__name__
        if index == 2 and kind in KILLED and not (grave := Path(graves, kind)).exists():
            grave.write_text(f"{number}/{index}")
            os.kill(os.getpid(), signal.SIGKILL)
    return result


def announced(read, file, name, settings, **options):
    print(f"{settings.key} read {name} here")
    return read(file, name, settings, **options)


def main(graves=None, *stages):
    maps, ordered_map = itertools.count(), parallel.ordered_map

    def disturbed_map(function, pieces, **options):
        work = partial(disturbed, function, graves, next(maps))
        return ordered_map(work, enumerate(pieces), **options)

    parallel.ordered_map = snapshots.ordered_map = cluster.ordered_map = disturbed_map
    gathering.file_rows = partial(announced, gathering.file_rows)
    snapshots.PIECE_BYTES, groups.BLOCK_BYTES = 400_000, 1
    with tempfile.TemporaryDirectory(dir="data") as scratch, sharing(Path(scratch)):
        for name, *arguments in map(str.split, stages or STAGES):
            runpy.run_module(f"stages.{name}")["main"](*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
