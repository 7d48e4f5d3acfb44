"""Freeze a release: `python -m tests.released.freeze CHECKOUT NAME` writes the folder tests/released/NAME.

The release in CHECKOUT makes a project, builds it with `dvc repro`, and describes it. Never rewrite a
frozen folder: it stands for what users have on their disks.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.helpers import run
from tests.released.inputs import write_inputs

HERE = Path(__file__).resolve().parent
KEPT = (
    *(".dvc/config", ".dvc/.gitignore", ".dvcignore", ".gitattributes", ".gitignore", "requirements.txt"),
    *("params.yaml", "dvc.yaml", "dvc.lock", "recipes", "stages", "inputs", "metrics", "data"),
)
# Other people's work. The tests put GPT-2's tokenizer back.
LEFT_OUT = ("data/pretrained/gpt2", "data/demo")


def build(checkout, project):
    run(checkout, sys.executable, "-m", "corpusmill", "init", project, env={"PYTHONPATH": str(checkout)})
    write_inputs(project / "inputs")
    shutil.copy(HERE / "params.yaml", project)
    run(project, "dvc", "repro", env={"PYTHONPATH": str(project)})


def freeze(project, folder):
    observed = run(project, sys.executable, HERE / "observe.py", env={"PYTHONPATH": str(project)}).stdout
    observed = json.loads(observed)
    observed["gpt2_files"] = sorted(file.name for file in (project / "data/pretrained/gpt2").iterdir())
    folder.mkdir()
    for name, value in observed.items():
        entries = value.items() if isinstance(value, dict) else ()
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(item)}" for key, item in entries)
        (folder / f"{name}.json").write_text(f"{{\n{lines}\n}}\n" if lines else f"{json.dumps(value)}\n")
    with tarfile.open(folder / "project.tar.xz", "w:xz") as archive:
        for name in KEPT:
            archive.add(project / name, name, filter=_anonymous)


def _anonymous(member):
    if member.name in LEFT_OUT or member.name.endswith("__pycache__"):
        return None
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(sys.argv[1]).resolve(), Path(scratch, "project"))
        freeze(Path(scratch, "project"), HERE / sys.argv[2])
