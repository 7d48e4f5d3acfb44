"""Build chat data with assistant-only loss masks, mixed by weight and packed."""

from pathlib import Path

from corpusmill.core.snapshots import open_snapshot
from corpusmill.project import layout
from corpusmill.project.settings.params import load_params
from corpusmill.project.stage import present, run_stage, write_metrics
from corpusmill.sft.build import build_sft


def main() -> None:
    params = load_params()
    sft = present(params.sft, "sft")
    metrics = build_sft(
        layout.SFT,
        {name: open_snapshot(layout.snapshot_path(name)) for name in sft.sources},
        sft.sources,
        tokenizer_path=Path(sft.tokenizer),
        template_name=sft.template,
        block_size=sft.block_size,
        truncate=sft.too_long == "truncate",
        validation_fraction=sft.validation_fraction,
        seed=sft.seed,
    )
    write_metrics(metrics, "sft")


if __name__ == "__main__":
    run_stage(main)
