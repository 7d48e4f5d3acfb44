"""Hold every kind of stage to its revision, and to the deps and params of its stanza."""

import os
import re
import shutil
import sys
from collections import defaultdict
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest

from corpusmill.project import revisions
from corpusmill.project.stanzas import stage_names
from corpusmill.settings import params as params_module
from corpusmill.settings.base import Kind
from tests.helpers import ROOT, read_metrics, run, write_jsonl
from tests.pipeline import everything

OPENED = []  # an audit hook can't be removed, so it writes to a list only while there is one
sys.addaudithook(lambda event, details: event == "open" and OPENED and OPENED[0].append(details[0]))


@pytest.fixture(scope="module")
def built_here(tmp_path_factory):
    """The hashes, and for each stage the files that it opened and the settings that it looked at."""
    reads, looked_at = {}, []

    def spy(settings, name):
        if name in type(settings).model_fields and OPENED and not _is_checking():
            looked_at.append((settings, name))
        return object.__getattribute__(settings, name)

    @contextmanager
    def recording(stage):
        OPENED.append([])
        looked_at.clear()
        try:
            yield
        finally:
            opened = OPENED.pop()
        paths = {Path(os.path.relpath(each)) for each in opened if isinstance(each, str | Path)}
        entries = params_module.load_params().entries()
        keys = {
            f"{entry.key}.{name}"
            for settings, name in looked_at
            for entry in entries
            if entry.settings == settings and name in entry.settings.model_fields_set
        }
        reads[stage] = {path for path in paths if path.parts[0] != ".." and path.is_file()}, keys

    with chdir(tmp_path_factory.mktemp("everything")), pytest.MonkeyPatch.context() as patch:
        everything.write_project(everything.MAIN)
        patch.setattr(Kind, "__getattribute__", spy)
        hashes = everything.build(recording)
        patch.undo()
        yield hashes, reads


def _is_checking():
    """Loading and the watch check every setting. What a kind makes of other sections, `sync` writes down."""
    frame = sys._getframe()
    while frame and not re.search(r"corpusmill/(settings/|project/watch)", frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None


def assert_golden(project, entries):
    assert everything.unexplained(project, entries) == [], "Raise the revisions of these stages."
    assert everything.recorded(project) == entries, "Run `python -m tests.pipeline.everything`."


def test_bytes_move_only_with_a_revision(built_here):
    entries, _ = built_here
    assert_golden("main", entries)
    assert set(map(everything.kind_of, entries)) == revisions.installed().keys() - everything.UNHASHED


def test_bytes_move_only_with_a_revision_under_other_settings(tmp_path):
    with chdir(tmp_path):
        everything.write_project(everything.VARIANT)
        assert_golden("variant", everything.build())


def test_the_golden_project_has_several_pieces_and_work_for_its_rules(built_here):
    for source in ("text", "clean", "loud", "best", "web", "blend", "annealed"):
        assert len(list(Path("data/raw", source).glob("*.parquet"))) > 1, source
    web = read_metrics("curate_web")
    assert {reason.partition("_")[0] for reason in web["dropped"]} == {"blocked", "c4", "fineweb"}
    assert {"documents_with_masked_phones", "recurring_lines_removed"} <= web["noted"].keys()
    assert {"contaminated", "exact_duplicate", "near_duplicate"} <= read_metrics("curate_clean")[
        "dropped"
    ].keys()
    for chats in ("sft", "chat_sets_published", "chat_sets_tagged"):
        sources = read_metrics(chats)["sources"]
        for name, rows in (("tools", 24), ("trees", 16)):
            # The other sets' validation chats stay out. Every other chat must get through the template.
            assert sources[name]["kept"] + sources[name]["dropped"].get("held_out", 0) == rows, chats
            assert sources[name]["kept"] > rows / 2, chats


def test_a_stage_opens_only_files_that_dvc_watches_for_it(built_here):
    unwatched = {}
    for stage, (files, _) in built_here[1].items():
        known = [Path(str(each)) for each in (*stage.deps, *stage.outs)]
        if stage.addressing == "report":
            # A card stands for its snapshot, and origins, with their checksums, for a set of shards.
            known += [Path("data/raw", card.stem) for card in Path("data/cards/sources").iterdir()]
            known += [Path("data/shards"), Path("data/vocab_bundle"), *Path("metrics").glob("shards_*")]
        known += [Path("params.yaml"), Path(".gitignore"), Path(".dvcignore"), Path(".dvc/tmp")]
        known.append(revisions.RECORD)
        if more := sorted(str(file) for file in files if not any(map(file.is_relative_to, known))):
            unwatched[stage.addressing] = more
    assert unwatched == {}
    assert sum(len(files) for files, _ in built_here[1].values()) > 100


def test_a_stage_looks_only_at_settings_that_dvc_watches_for_it(built_here):
    unwatched = defaultdict(list)
    for stage, (_, keys) in built_here[1].items():
        watched = [key for dep in stage.params for key in dep.params]
        for key in sorted(keys):
            if not any(f"{key}.".startswith(f"{each}.") for each in watched):
                unwatched[stage.addressing].append(key)
    assert dict(unwatched) == {}, unwatched
    assert sum(len(keys) for _, keys in built_here[1].values()) > 40


def test_the_table_names_the_stages_and_outputs_that_dvc_finds(built_here):
    stages, params = {stage.addressing: stage for stage in built_here[1]}, params_module.load_params()
    assert {"check", *stages} == stage_names(params)
    for output in params.outputs():
        outs = {Path(str(out)) for out in stages[output.stage].outs}
        assert {output.path, output.metrics, output.origins or output.path} <= outs
    scripts = {path.stem for path in (ROOT / "stages").glob("[a-z]*.py")}
    assert scripts - revisions.installed().keys() == {"check"}


def test_the_design_pages_steps_add_a_kind_of_source(tmp_path):
    module, script = (
        re.sub(r"(?m)^   ", "", block)
        for block in re.findall(r"```python\n(.*?)   ```", (ROOT / "docs/design.md").read_text(), re.DOTALL)
    )
    for folder in ("corpusmill", "stages"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "stages/first.py").write_text(script)
    row = "    first: dict[Name, FirstSource] = {}\n"
    additions = {
        "settings/sources.py": (r"\Z", module),
        "settings/sections.py": (r"(?=    hub: dict)", row),
        "project/revisions.yaml": (r"\Z", "first: 1\n"),
        "steps.py": (r"(?<=\nif TYPE_CHECKING:\n)", "    from corpusmill.curate.step import run_step\n"),
    }
    for name, (place, lines) in additions.items():
        file = tmp_path / "corpusmill" / name
        text = file.read_text().replace(
            "CustomSource, HeldOutCount", "CustomSource, FirstSource, HeldOutCount"
        )
        file.write_text(re.sub(place, lines, text, count=1))
    write_jsonl(tmp_path / "a.jsonl", [{"text": "One."}, {"text": "Two."}, {"text": "Three."}])
    (tmp_path / "params.yaml").write_text(
        "sources: {local: {a: {path: a.jsonl}}, first: {b: {source: a, documents: 2}}}"
    )
    for command in (
        "dvc init --no-scm",
        "python -m corpusmill sync",
        "dvc repro",
        "python -m corpusmill verify raw/b",
    ):
        run(tmp_path, *command.split())
    assert "Two." in run(tmp_path, "python", "-m", "corpusmill", "show", "raw/b", "1").stdout
