"""Run the parallel stages in the current project, each with a slow first piece.

Given a folder, the worker that gets the third piece of each map also kills itself, once, and leaves a
file there. Each file that `ingest` reads in this process is printed.
"""

import itertools
import os
import runpy
import signal
import sys
import time
from functools import partial
from pathlib import Path

from corpusmill.core import parallel, snapshots
from corpusmill.readers import source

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
        "vocab_bundle",
        "holdout test",
        "holdout train",
    ),
    *("corpus", "communication", "quality", "sft", "shards pretrain"),
]


def disturbed(function, grave, numbered):
    index, piece = numbered
    if index == 0:
        time.sleep(0.15)
    if grave and index == 2 and not grave.exists():
        grave.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    return function(piece)


def announced(read, file, name, settings, **options):
    print(f"{settings.key} read {name} here")
    return read(file, name, settings, **options)


def main(graves=None):
    maps = itertools.count()

    def disturbed_map(function, pieces, **options):
        grave = graves and Path(graves) / str(next(maps))
        return parallel.ordered_map(partial(disturbed, function, grave), enumerate(pieces), **options)

    snapshots.ordered_map = disturbed_map
    source.file_rows = partial(announced, source.file_rows)
    for name, *arguments in map(str.split, STAGES):
        runpy.run_module(f"stages.{name}")["main"](*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
