"""A project's stage scripts: copies of ours, which the user may edit and `upgrade` renews."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corpusmill.project import layout
from corpusmill.project.pipeline import script_of

_PACKAGE = Path(__file__).resolve().parent.parent


def template_root() -> Path:
    """The folder that a wheel installs beside the package, else the checkout that holds it."""
    installed = _PACKAGE.with_name("corpusmill_template")
    return installed if installed.is_dir() else _PACKAGE.parent


def script_path(name: str) -> Path:
    return layout.STAGES / f"{name}.py"


def our_scripts(stages: Mapping[str, Any]) -> dict[str, bytes]:
    """What these stanzas of ours run, by name."""
    names = dict.fromkeys(["__init__", *(str(script_of(stanza)) for stanza in stages.values())])
    return {name: (template_root() / script_path(name)).read_bytes() for name in names}


def fingerprint(content: bytes) -> str:
    """The same for a file that git checked out with CRLF."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:12]


def is_edited(path: Path, ours: str | None) -> bool:
    return path.is_file() and fingerprint(path.read_bytes()) != ours
