"""Build one more set of chats: for supervised training, or of preferences for DPO or KTO."""

from corpusmill.stage import entry, load_params, run_stage, write_metrics
from corpusmill.steps import CHAT_SETS, build_sft, load_held_out, open_source


def main(name: str) -> None:
    params = load_params()
    chats = entry(params.chat_sets, "chat_sets", name)
    metrics = build_sft(
        CHAT_SETS / name,
        {source: open_source(source) for source in chats.sources},
        chats.sources,
        held_out=load_held_out(params),
        setting=f"chat_sets.{name}",
        **chats.as_options(),
    )
    write_metrics(metrics, "chat_sets", name)


if __name__ == "__main__":
    run_stage(main)
