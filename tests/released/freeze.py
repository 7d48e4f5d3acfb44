"""Freeze a release: `python -m tests.released.freeze CHECKOUT NAME` writes the folder tests/released/NAME.

The release in CHECKOUT makes a project, builds it with `dvc repro`, and describes it. Never rewrite a
frozen folder: it stands for what users have on their disks.
"""

import json
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.helpers import run
from tests.released.inputs import write_inputs

HERE = Path(__file__).resolve().parent
# A project with all these sections has a `demo` stage. Nothing reads its text, which is other people's work.
LEFT_OUT = {".git", ".dvc/cache", ".dvc/tmp", "data/demo"}
SCRIPTS = {
    "rename.py": "def process(document, old, new):\n    return document.text.replace(old, new)\n",
    "mentions.py": """\
import corpusmill

project = corpusmill.Project()
count = sum(project.user["word"] in document.text for document in project.documents("clean"))
with open("data/mentions.txt", "w") as file:
    print(count, file=file)
""",
}
OWN_STAGE = """\
  # This stage is the user's own.
  mentions:
    cmd: python mentions.py
    deps: [mentions.py, data/raw/clean]
    params: [user.word]
    outs: [data/mentions.txt]
"""


def build(project, name, env):
    write_inputs(project / "inputs")
    run(project, sys.executable, "-m", "corpusmill", "init", ".", "--data", "inputs/tales.jsonl", env=env)
    shutil.copy(HERE / "params.yaml", project)
    for script, text in SCRIPTS.items():
        (project / script).write_text(text)
    # `init` says where corpusmill was installed from, which is a folder on the machine that freezes it.
    origin = f"corpusmill @ git+https://example.com/corpusmill.git@{name}"
    _replace(project / "requirements.txt", r"^.*file://.*$", origin)
    run(project, sys.executable, "-m", "corpusmill", "sync", env=env)
    _replace(project / "dvc.yaml", r"^stages:\n", f"stages:\n{OWN_STAGE}")
    run(project, "dvc", "repro", env=env)


def _replace(file, pattern, replacement):
    text, count = re.subn(pattern, replacement, file.read_text(), flags=re.MULTILINE)
    assert count == 1, f"{file.name} has {pattern} {count} times."
    file.write_text(text)


def freeze(project, folder, env):
    observed = json.loads(run(project, sys.executable, HERE / "observe.py", env=env).stdout)
    folder.mkdir()
    for name, value in observed.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
        (folder / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
    with tarfile.open(folder / "project.tar.xz", "w:xz") as archive:
        for path in sorted(project.iterdir()):
            archive.add(path, path.name, filter=_anonymous)


def _anonymous(member):
    if member.name in LEFT_OUT or member.name.endswith("__pycache__"):
        return None
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    checkout, name = sys.argv[1:]
    env = {"PYTHONPATH": str(Path(checkout).resolve()), "PYTHONDONTWRITEBYTECODE": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(scratch, "project"), name, env)
        freeze(Path(scratch, "project"), HERE / name, env)
