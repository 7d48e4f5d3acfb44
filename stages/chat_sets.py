"""Build one more set of chats: for supervised training, or of preferences for DPO or KTO."""

from corpusmill.artifacts.chat_sets import build_sft
from corpusmill.core import layout
from corpusmill.core.snapshots import open_snapshot
from corpusmill.settings.artifacts import CHAT_SETS
from corpusmill.settings.params import load_params
from corpusmill.settings.sources import load_held_out
from corpusmill.stage import entry, run_stage, write_metrics


def main(name: str) -> None:
    params = load_params()
    chats = entry(params.chat_sets, "chat_sets", name)
    metrics = build_sft(
        CHAT_SETS / name,
        {source: open_snapshot(layout.snapshot_path(source)) for source in chats.sources},
        chats.sources,
        held_out=load_held_out(params),
        setting=f"chat_sets.{name}",
        **chats.as_options(),
    )
    write_metrics(metrics, "chat_sets", name)


if __name__ == "__main__":
    run_stage(main)
