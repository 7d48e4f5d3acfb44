"""Read from the two places that keep a project's past: git, and DVC's cache."""

import json
import os
import subprocess
from functools import cached_property
from pathlib import Path

from corpusmill.core.errors import CorpusmillError

_USUAL_CACHE = Path(".dvc/cache")


def git(*arguments: str | Path) -> bytes | None:
    """Return what git prints, or None if it fails. A project can be built without git."""
    # A partial clone would otherwise download the files that it lacks.
    environment = os.environ | {"GIT_NO_LAZY_FETCH": "1"}
    try:
        return subprocess.run(["git", *arguments], capture_output=True, env=environment, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def file_at(revision: str, path: Path) -> bytes | None:
    """Return a file as a commit has it, or as git's index does with `:0` to `:3`."""
    return git("cat-file", "blob", f"{revision}:./{path.as_posix()}")


class DvcCache:
    """DVC's cache. Importing DVC is slow, so its settings are read only if the usual folder lacks a file."""

    def path(self, md5: str) -> Path:
        """Return where the file with this hash is, or would be."""
        name = Path("files", "md5", md5[:2], md5[2:])
        return _USUAL_CACHE / name if (_USUAL_CACHE / name).is_file() else self._folder / name

    def files_of(self, output: Path, md5: str) -> dict[Path, str]:
        """Return the hash of each file of a locked output. A folder has none if the cache lacks its list."""
        if not md5.endswith(".dir"):
            return {output: md5}
        try:
            return {output / each["relpath"]: each["md5"] for each in json.loads(self.path(md5).read_bytes())}
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    @cached_property
    def _folder(self) -> Path:
        from dvc.config import Config, ConfigError

        try:
            return Path(Config(".dvc").get("cache", {}).get("dir") or _USUAL_CACHE)
        except ConfigError as error:
            raise CorpusmillError(f".dvc/config: {error}. Fix the file.") from None
