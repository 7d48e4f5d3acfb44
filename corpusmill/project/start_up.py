"""Stop the scripts of a project that release 0.2.0 wrote, until `corpusmill upgrade` has renewed them.

Such a project's stages/__init__.py calls `hasten`, so this module and that function must keep their names.
Its scripts import modules that this release lacks, and would end in a traceback. By then DVC has removed the
outputs of the stage that it is starting, so they are put back first.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, run_for_user, warn
from corpusmill.project import revisions

_CHECKED_CONTENT = b"params.yaml is valid\n"  # all that the stage `check` ever writes there


def hasten() -> None:
    """Exit with advice if DVC is starting a stage, or if one of our scripts is run by hand.

    The user's own modules in stages/ can still be imported, and run by hand.
    """
    # While Python imports the package of `-m stages.NAME`, only the original arguments hold the name.
    scripts = {word.removeprefix("-m").removeprefix("stages.") for word in sys.orig_argv if "stages." in word}
    if "DVC_STAGE" in os.environ or scripts & {*revisions.installed(), *layout.UNREVISED}:
        run_for_user(_stop)


def _stop() -> None:
    if stage := os.environ.get("DVC_STAGE"):
        _restore_outputs(stage)
    raise CorpusmillError(revisions.NEEDS_UPGRADE)


def _restore_outputs(stage: str) -> None:
    """Bring back each output that dvc.lock records. `dvc checkout` can't, as the running DVC locks them."""
    from dvc.repo import Repo

    with Repo() as repo:
        # Where DVC was started in another folder, the path of dvc.yaml and a colon come before the name.
        outs = [out for out in repo.index.outs if f":{stage}".endswith(f":{getattr(out.stage, 'name', '')}")]
        for out in outs:
            if out.hash_info and not out.exists and not _restore(out):
                warn(f"DVC has removed {out}, and its cache has no copy. Get it back with `dvc pull`.")


def _restore(out: Any) -> bool:
    path = Path(out.fs_path)
    if out.use_cache:
        out.checkout(allow_missing=True)
    elif path == layout.CHECKED.absolute():
        path.write_bytes(_CHECKED_CONTENT)
    # DVC's record of runs keeps metrics in the cache, and git may have only an earlier build's.
    elif (cached := Path(out.cache_path)).is_file() and not out.is_dir_checksum:
        shutil.copyfile(cached, path)
    else:
        subprocess.run(["git", "checkout", "--quiet", "--", path], capture_output=True)
    return path.exists()
