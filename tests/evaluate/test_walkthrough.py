import re

from tests.helpers import ROOT, read_metrics, run, write_jsonl


def test_the_commands_of_the_page_lead_to_a_tuned_mix(corpora, tmp_path):
    write_jsonl(
        tmp_path / "web/text.jsonl", [{"text": text} for text in corpora["speeches"] + corpora["more"]]
    )
    write_jsonl(tmp_path / "code/text.jsonl", [{"text": text} for text in corpora["code"]])
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guides/mix.md").read_text(), re.DOTALL))
    author = {f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    printed = run(tmp_path, "bash", "-ec", script, env=author | {"PYTHONPATH": str(ROOT)}).stdout
    assert "blend is better than web" in printed and "tuned is better than present" in printed
    assert re.search(r"sources.mixed.blend.sources.code +0.05 +0\.\d", printed)
    assert 0.3 < read_metrics("mix_blend", tmp_path / "blend")["sources"]["code"]["share"] < 0.8
    assert (tmp_path / "blend/data/shards/pretrain/train.bin").stat().st_size >= 2 * 50_000
