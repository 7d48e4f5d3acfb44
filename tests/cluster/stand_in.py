"""A stand-in for a Ray cluster with shared storage. It runs each task at once, on pickled copies."""

import os
import pickle
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

from corpusmill.core import cluster
from corpusmill.core.bulk import decompressed


class Ray:
    tasks, messages = 0, b""  # the messages as they are before compression

    put = staticmethod(pickle.dumps)

    def remote(self, **_):
        return lambda function: SimpleNamespace(remote=lambda *arguments: self._run(function, *arguments))

    def _run(self, function, work, piece):
        self.tasks += 1
        with patch.dict(os.environ, CORPUSMILL_RAY_ADDRESS="", CORPUSMILL_WORKERS="1"):
            result = function(pickle.loads(work), piece)
        for message in (piece[0], result[0]):
            self.messages += decompressed(message, "zstd").to_pybytes()
        return self.tasks, pickle.dumps(result)

    def get(self, job):
        return pickle.loads(job[1])

    def cluster_resources(self):
        return {"CPU": 2}

    def is_initialized(self):
        return False


@contextmanager
def shared_cluster():
    """Work as a stage does on a cluster that sees the current folder."""
    with TemporaryDirectory(dir=".") as scratch:
        (folder := Path(scratch, "shared").resolve()).mkdir()
        with (
            patch.dict(os.environ, CORPUSMILL_RAY_ADDRESS="stand-in"),
            patch.object(cluster, "_connect", return_value=(ray := Ray())),
            patch.object(cluster, "_probed", return_value=folder),
            cluster.sharing(Path(scratch)),
        ):
            yield ray
