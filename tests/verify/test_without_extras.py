"""`verify`, `show`, `diff` and the report work without the optional libraries."""

import json
import subprocess
import sys
from pathlib import Path

from tests.verify.small import build, change, outcome

OPTIONAL = ["torch", "transformers", "sentencepiece", "pycld2", "datasets"]


def run_without_extras(module, *arguments):
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({OPTIONAL})); "
        f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    )
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


def test_the_commands_and_the_report_need_no_extra(small):
    report = json.loads(run_without_extras("corpusmill", "verify", "--json").stdout)
    assert (report["ok"], [one for one in report["checks"] if "needs the extra" in one["detail"]]) == (
        True,
        [],
    )
    for arguments in (["show", "quality"], ["show", "raw/clean", "--dropped"], ["diff", "workspace"]):
        done = run_without_extras("corpusmill", *arguments)
        assert done.returncode == 0, done.stderr
    done = run_without_extras("stages.report")
    assert "Cleaning" in Path("data/report.html").read_text("utf-8"), done.stderr


def test_a_check_that_needs_an_extra_is_skipped_with_its_name(small, monkeypatch):
    turn = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    Path("data/tokenizer/chat_template.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}")
    change(small, {"sft.template": "tokenizer"})
    build("sft")
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = outcome("sft", "answers")
    assert result.status == "skipped"
    assert "needs the extra `chat`" in result.detail
