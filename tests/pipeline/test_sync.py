"""`corpusmill sync`, and what DVC makes of the dvc.yaml that it writes."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpusmill.core.errors import CorpusmillError
from corpusmill.project.dvc_yaml import HEADING, body_of, dvc_index, stale_stages, synced
from corpusmill.project.editing import REMOVED, inline, load, with_changes
from corpusmill.project.stanzas import pipeline, stage_names
from corpusmill.settings.params import load_params, parse_params
from stages import check
from tests.helpers import ROOT, folder_bytes, run, write_jsonl, write_params
from tests.projects import reproduce

TEXT = "sources:\n  local:\n    text: {path: text.jsonl}\n"
SHARDS = TEXT + "tokenizer: {source: text, vocab_size: 300}\nshards:\n  one: {source: text}\n"
SECTIONS = {
    "tokenizer": {"source": "a"},
    "vocab_bundle": {"source": "a"},
    "held_out": {"a": 3},
    "communication": {"sources": {"a": 1}},
    "sft": {"sources": {"a": 1}},
    "shards": {"x": {"source": "a"}, "y": {"source": "a", "tokenizer": "mine"}},
    "probe": {},
}
OWN = """\
  # About my stage.
  mine:   # aligned by hand
    cmd: python mine.py '#1'
    params: [user.x]
"""


def test_this_repositorys_pipeline_is_in_sync(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert synced(HEADING, pipeline(load_params())) == Path("dvc.yaml").read_text(), "Run `make`."


@pytest.mark.parametrize(
    "changes",
    [
        {"sources.hub.web": {"dataset": "a/b"}, "communication.sources": {"speeches": 1, "chats": 2}},
        {"sft.sources.chats": 2, "quality.sources.docs": 0},
        {"sources.curated": {"a": {"source": "docs"}, "b": {"source": "a"}}},
        {"sources.local.speeches.path": "mine"},
        {"shards.pretrain.validation_tokens": 0, "sft.validation_fraction": 0, "holdout.test_rows": 9},
        {"shards.pretrain.source": "docs", "windows.seq_len": 64},
        {"shards.more": {"source": "chats", "tokenizer": "data/vocab_bundle", "format": "llmc"}},
        {"pretrained.other": {"repo": "a/b"}, "sft.tokenizer": "data/pretrained/other"},
        {"quality.base": "mine.pt", "windows.source": "docs"},
        {"probe.p": {"artifact": "data/sft", "tokenizer": "data/tokenizer", "source": "docs"}},
    ],
)
def test_an_edit_of_a_value_needs_no_sync(tmp_path, changes):
    write_params(tmp_path, changes)
    demo = (ROOT / "recipes/demo.yaml").read_text()
    assert pipeline(load_params(tmp_path / "params.yaml")) == pipeline(parse_params(demo))


@settings(max_examples=6)
@given(st.lists(st.sets(st.sampled_from(sorted(SECTIONS))), min_size=2, max_size=3))
def test_any_run_of_syncs_keeps_what_is_the_users_and_leaves_nothing_else(steps):
    text = f"# Top.\nvars: [mine.yaml]\nstages:\n{OWN}\n# Last.\nmetrics: [mine.json]\n"
    for chosen in steps:
        sections = {"sources": {"local": {"a": {"path": "a"}}}} | {key: SECTIONS[key] for key in chosen}
        wanted = pipeline(parse_params(inline(sections)))
        text = synced(text, wanted)
        assert synced(text, wanted) == text
        assert OWN in text and text.startswith("# Top.\n") and "\n# Last.\nmetrics: [mine.json]\n" in text
        written = load(text)
        assert written["stages"] == wanted["stages"] | load(OWN)
        assert list(written["stages"])[:-1] == list(wanted["stages"])
        assert written.get("artifacts", {}) == wanted["artifacts"]
        assert "mine.yaml" in written["vars"]


def test_comments_and_freezing_in_our_stanzas_outlast_a_rewrite():
    text = synced(HEADING, pipeline(parse_params(SHARDS)))
    text = text.replace("stages.tokenizer\n", "stages.tokenizer  # slow\n    # Inside.\n    frozen: true\n")
    assert stale_stages(text, pipeline(parse_params(SHARDS))["stages"]) == []
    text = synced(text, pipeline(parse_params(SHARDS + "held_out: {text: 1}")))
    assert "data/held_out" in load(text)["stages"]["tokenizer"]["deps"]
    assert load(text)["stages"]["tokenizer"]["frozen"]
    text = synced(text, pipeline(parse_params(TEXT)))
    assert "# slow" in text and "# Inside." in text and "tokenizer" not in load(text)["stages"]


def test_a_users_stage_or_script_is_never_overwritten(new_project, command):
    new_project(TEXT)
    Path("stages/tokenizer.py").write_text("mine")
    Path("params.yaml").write_text(SHARDS)
    assert "stages/tokenizer.py has a name that params.yaml now needs" in command("sync")
    with Path("dvc.yaml").open("a") as file:
        file.write("  tokenizer: {cmd: python -m stages.tokenizer}\n")
    assert "your stage `tokenizer`" in command("sync")
    assert Path("stages/tokenizer.py").read_text() == "mine"


def test_entries_that_read_different_things_get_exact_deps(new_project):
    new_project(
        """
        sources:
          local: {a: {path: a}, b: {path: b}, c: {path: c}}
          custom:
            plain: {source: a, script: f.py}
            helped: {source: b, script: g.py, deps: [x.txt, y]}
          mixed:
            two: {sources: {a: 1, b: 1}}
            three: {sources: {a: 1, b: 1, plain: 1}}
          selected:
            best: {source: a, like: c, keep: 0.5}
        """
    )
    with dvc_index() as index:
        deps = {
            stage.addressing: {str(dep) for dep in stage.deps if "stages/" not in str(dep)}
            for stage in index.stages
        }
        keys = {
            stage.addressing: {key for dep in stage.params for key in dep.params} for stage in index.stages
        }
    always = {"data/checked", "params.yaml", "revisions.yaml"}
    assert deps["custom@plain"] - always == {"data/raw/a", "f.py"}
    assert deps["custom@helped"] - always == {"data/raw/b", "g.py", "x.txt", "y"}
    assert deps["mix@two"] - always == {"data/raw/a", "data/raw/b"}
    assert deps["mix@three"] - always == {"data/raw/a", "data/raw/b", "data/raw/plain"}
    assert keys["score@best"] == {"score", "sources.selected.best.like", "sources.selected.best.source"}
    assert deps.keys() == stage_names(load_params())


def test_check_allows_an_input_that_a_users_stage_will_make(new_project):
    new_project(TEXT)
    with pytest.raises(CorpusmillError, match=r"text\.jsonl, which does not exist"):
        check.main()
    with Path("dvc.yaml").open("a") as file:
        file.write("  mine: {cmd: python mine.py, outs: [text.jsonl]}\n")
    check.main()


def test_check_refuses_a_language_that_the_detector_does_not_know(new_project):
    new_project("sources: {local: {a: {path: stages}}, curated: {b: {source: a, language: [en, english]}}}")
    with pytest.raises(CorpusmillError, match=r"b\.language has 'english', but .* by its ISO 639 code"):
        check.main()


def test_a_small_project_from_first_build_to_pruning(new_project, command, prose):
    project = new_project(SHARDS + "user: {x: 2}\n")
    write_jsonl(project / "text.jsonl", [{"text": text} for text in prose[:20]])
    Path("mine.py").write_text(
        "import corpusmill\nproject = corpusmill.Project()\n"
        "open('mine.txt', 'w').write(str(project.user['x'] * len(list(project.documents('text')))))"
    )
    with Path("dvc.yaml").open("a") as file:
        file.write(
            "  mine: {cmd: python mine.py, deps: [data/raw/text], params: [user.x], outs: [mine.txt]}\n"
        )
    assert set(reproduce(project)) == {"ingest@text", "tokenizer", "shards@one", "report", "mine"}
    assert Path("mine.txt").read_text() == "40"
    assert "0 failed" in command("verify")

    before = folder_bytes(project / "data")
    Path("params.yaml").write_text(SHARDS + "user: {x: 2}\nheld_out: {text: 2}\n")
    assert "Run `corpusmill build`" in run(project, "dvc", "repro", check=False).stderr
    assert folder_bytes(project / "data") | {"checked": before["checked"]} == before

    Path("params.yaml").write_text(TEXT + "user: {x: 2}\n")
    assert "data/shards/one data/tokenizer metrics/shards_one_info.json" in command("sync")
    assert Path("data/tokenizer").exists() and not Path("stages/shards.py").exists()
    command("sync", "--prune")
    assert not Path("data/tokenizer").exists() and not Path("data/shards/one").exists()
    assert Path("mine.txt").exists() and Path("data/raw/text").exists()
    assert command("sync") == "dvc.yaml is up to date."


@pytest.mark.parametrize(
    "removed",
    ["held_out", "pretrained", "holdout", "communication", "sft", "compare.c", "sources.selected.s.label"],
)
def test_a_stage_that_loses_a_dep_or_a_key_gets_another_command(removed):
    """Or DVC would call its old output up to date."""
    before = """
    sources:
      local: {a: {path: a}, b: {path: b}}
      selected: {s: {source: a, like: b, label: grade, keep: 0.5}}
    held_out: {a: 1}
    pretrained: {gpt2: {repo: a/b}}
    tokenizer: {source: a}
    windows: {source: a}
    holdout: {}
    corpus: {test_split: mine.npz}
    communication: {sources: {a: 1}}
    quality: {sources: {a: 1}, base: mine.pt}
    sft: {sources: {a: 1}}
    shards: {x: {source: a}}
    compare: {c: {candidates: [a, b], targets: [a]}}
    """
    after = with_changes(before.encode(), {removed: REMOVED})
    old, new = (
        {name: body_of(stanza) for name, stanza in pipeline(parse_params(text))["stages"].items()}
        for text in (before, after)
    )
    shrunk = [
        name
        for name in old.keys() & new.keys() - {removed.partition(".")[0]}
        if any(each not in new[name][part] for part in ("deps", "params") for each in old[name].get(part, []))
    ]
    assert shrunk and [name for name in shrunk if old[name]["cmd"] == new[name]["cmd"]] == []


def test_what_looks_like_ours_but_is_the_users_stays():
    theirs = """\
artifacts:
  report: {path: data/report.html}
  tokenizer: {path: data/tokenizer, labels: [mine]}
plots: [a.csv]  # Mine.
stages:
  my_stats: {cmd: python -m stages.my_stats, params: [{revisions.yaml: [ingest]}]}
"""
    text = synced(theirs, pipeline(parse_params(SHARDS + "communication: {sources: {text: 1}}")))
    assert "# Mine." in text and "a.csv" in load(text)["plots"]
    assert all(load(theirs)[block].items() <= load(text)[block].items() for block in ("artifacts", "stages"))
    assert list(load(synced(text, pipeline(parse_params(TEXT))))["artifacts"]) == ["report"]


def test_a_stanza_that_dvc_has_sorted_is_still_in_sync(new_project):
    project = new_project(SHARDS + "held_out: {text: 1}\n")
    Path("text.jsonl").touch()
    run(project, "dvc", "freeze", "held_out", "report")
    check.main()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\nstages:", "\nplots: {a: b}\nstages:"),
        ("\nstages:", "\nvars: mine.yaml\nstages:"),
        ("\nstages:", "\nstages:\n  2024: {cmd: x}"),
        ("\nstages:", "\nstages:\n  mine: {foreach: [a], do: }"),
    ],
)
def test_a_file_that_cannot_be_edited_safely_is_left_alone(new_project, command, old, new):
    new_project(SHARDS)
    Path("dvc.yaml").write_text(text := Path("dvc.yaml").read_text().replace(old, new))
    Path("params.yaml").write_text(SHARDS + "held_out: {text: 1}\n")
    assert command("sync").startswith("error: dvc.yaml")
    assert Path("dvc.yaml").read_text() == text


def test_a_users_alias_of_our_deps_keeps_its_value():
    text = synced(HEADING, pipeline(parse_params(SHARDS)))
    text = text.replace("stages.tokenizer\n    deps: [", "stages.tokenizer\n    deps: &mine [")
    text += "  mine: {cmd: x, deps: *mine}\n"
    stages = load(synced(text, pipeline(parse_params(SHARDS + "held_out: {text: 1}\n"))))["stages"]
    assert stages["mine"] == load(text)["stages"]["mine"]
    assert "data/held_out" in stages["tokenizer"]["deps"]


def test_sync_keeps_the_files_line_ends_mark_and_mode(new_project, command):
    new_project(TEXT)
    file = Path("dvc.yaml")
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    file.chmod(0o640)
    date = file.stat().st_mtime_ns
    assert command("sync") == "dvc.yaml is up to date." and file.stat().st_mtime_ns == date
    Path("params.yaml").write_text(SHARDS)
    command("sync")
    content = file.read_bytes()
    assert content.startswith(b"\xef\xbb\xbf# The") and b"stages.shards" in content
    assert content.count(b"\n") == content.count(b"\r\n") and file.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "stanza",
    [
        "{cmd: python -m stages.shards one}",
        "{cmd: x, deps: [stages/shards.py]}",
        "{foreach: [shards], do: {cmd: 'python -m stages.${item}'}}",
    ],
)
def test_a_script_that_a_users_stage_needs_is_kept(new_project, command, stanza):
    new_project(SHARDS)
    with Path("dvc.yaml").open("a") as file:
        file.write(f"  mine: {stanza}\n")
    Path("params.yaml").write_text(TEXT)
    command("sync", "--prune")
    assert Path("stages/shards.py").exists()
    assert Path("stages/tokenizer.py").exists() == ("${item}" in stanza)


@pytest.mark.parametrize(
    ("key", "value", "stages"),
    [
        ("communication.sources.docs", 1, "communication"),
        ("quality.sources.chats", 1, "quality"),
        ("sft.sources.docs", 1, "set_aside sft"),
        (
            "shards.more",
            {"source": "docs", "tokenizer": "data/tokenizer", "validation_tokens": 9},
            "set_aside",
        ),
        ("corpus.test_split", "mine.npz", "set_aside"),
        ("sources.curated.clean", {"source": "docs", "decontaminate": "chats"}, "curate"),
    ],
)
def test_a_new_source_of_a_stage_needs_a_sync(key, value, stages):
    demo = (ROOT / "recipes/demo.yaml").read_bytes()
    wanted = pipeline(parse_params(with_changes(demo, {key: value})))["stages"]
    before = pipeline(parse_params(demo))["stages"]
    changed = {name for name in wanted if wanted[name] != before[name]}
    assert changed == {*stages.split()}


def test_check_comes_first_even_if_a_source_is_misspelt_or_frozen():
    stages = pipeline(load_params(ROOT / "recipes/demo.yaml"))["stages"]
    others = {"data/pretrained/gpt2", "data/train_tokens.npz", "data/origins/communication_corpus.parquet"}
    others.add("data/set_aside")
    for name in stages.keys() - {"check"}:
        assert {"data/checked", *others} & set(body_of(stages[name])["deps"]), name


def test_the_order_of_a_scripts_options_is_seen():
    settings = TEXT + "  custom: {c: {source: text, script: a.py, options: {swap: {%s}}}}"
    one, other = (pipeline(parse_params(settings % swap)) for swap in ("a: b, b: c", "b: c, a: b"))
    assert one["stages"]["custom"]["do"]["cmd"] != other["stages"]["custom"]["do"]["cmd"]


def test_only_ignore_rules_that_could_reach_a_source_rerun_it(new_project):
    new_project("sources: {local: {text: {path: stages}}}")
    copies = []
    for line in ("", "/my output.txt", "/stages", "*.py"):
        with Path(".gitignore").open("a") as file:
            file.write(line and f"{line}\n")
        check.main()
        copies.append(Path("data/cards/ignored.txt").read_bytes())
    assert copies[0] == copies[1] != copies[2] != copies[3]
