import sys

import pytest

from corpusmill.core import terminal
from corpusmill.core.terminal import progress


@pytest.fixture
def work(monkeypatch):
    """Do steps of 1,000 documents, of which there are 10,000, on a clock of the test's."""

    def run(steps, seconds_each):
        now = 0
        monkeypatch.setattr(terminal, "monotonic", lambda: now)
        with progress("web\x1b", total=10_000) as bar:
            for _ in range(steps):
                now += seconds_each
                bar.update(1000)

    return run


def test_a_log_gets_the_share_the_time_left_and_the_rate_twice_a_minute(work, capsys):
    work(steps=7, seconds_each=10)
    assert capsys.readouterr().err.splitlines() == [
        r"web\x1b:  30% 3.00k/10.0k [00:30<01:10, 100doc/s]",
        r"web\x1b:  60% 6.00k/10.0k [01:00<00:40, 100doc/s]",
    ]


def test_a_terminal_gets_a_bar_that_is_cleared(work, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    work(steps=3, seconds_each=1)
    shown = capsys.readouterr().err
    assert "20%" in shown and "2.00k/10.0k" in shown
    assert "\n" not in shown and shown.endswith("\r")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_short_work_is_silent(work, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    work(steps=10, seconds_each=0.1)
    assert capsys.readouterr().err == ""
