# The pipeline, top to bottom. docs/design.md explains the choices that look odd:
# every stage depends on data/checked, and a stage that mixes sources depends on a folder of cards.

vars:
  - probe: {}  # so that a params.yaml may leave it out

# What colleagues come for. docs/sharing.md shows how to fetch one alone.
artifacts:
  tokenizer: {path: data/tokenizer, type: tokenizer, desc: A byte-level BPE that AutoTokenizer loads}
  vocab-bundle: {path: data/vocab_bundle, type: tokenizer, desc: An ASCII vocabulary with token and pair priors}
  test-split: {path: data/test_tokens.npz, type: dataset, desc: Held-out windows of token ids}
  train-split: {path: data/train_tokens.npz, type: dataset, desc: The first windows of the corpus}
  corpus: {path: data/corpus_300k.npz, type: dataset, desc: Training windows that are disjoint from the test split}
  communication: {path: data/communication_corpus.pt, type: dataset, desc: Dialogue and prose as one token stream}
  quality: {path: data/quality_corpus.pt, type: dataset, desc: A token stream with this project's code and docs added}
  sft: {path: data/sft, type: dataset, desc: Chats with assistant-only loss masks}
  shards: {path: data/shards, type: dataset, desc: "Token files for nanoGPT, llm.c or Megatron, a folder for each entry"}

plots:
  - Token coverage of the corpora:
      x: log2_entries
      y: {metrics/token_coverage.csv: [corpus, communication, quality]}
      y_label: share of tokens

stages:
  check:
    cmd: python -m stages.check
    deps: [params.yaml, stages/check.py, corpusmill/core, corpusmill/project]
    outs:
      - data/checked: {cache: false}

  demo:
    cmd: python -m stages.demo
    deps: [data/checked, requirements.txt, stages/demo.py, corpusmill/core, corpusmill/project,
           corpusmill/sources/demo.py]
    outs: [data/demo]
    metrics:
      - metrics/demo_info.json: {cache: false}

  fetch:
    foreach: ${sources.hub}
    do:
      cmd: python -m stages.fetch ${key}
      deps: [data/checked, requirements.txt, stages/fetch.py, corpusmill/core, corpusmill/project,
             corpusmill/sources]
      params: ["sources.hub.${key}"]
      outs: ["data/raw/${key}", "data/cards/sources/${key}.json", "data/cards/inputs/${key}.json"]
      metrics:
        - metrics/fetch_${key}_info.json: {cache: false}

  ingest:
    foreach: ${sources.local}
    do:
      cmd: python -m stages.ingest ${key}
      deps: [data/checked, requirements.txt, stages/ingest.py, corpusmill/core, corpusmill/project,
             corpusmill/sources, "${item.path}"]
      params: ["sources.local.${key}"]
      outs: ["data/raw/${key}", "data/cards/sources/${key}.json", "data/cards/inputs/${key}.json"]
      metrics:
        - metrics/ingest_${key}_info.json: {cache: false}

  curate_references:
    foreach: ${sources.curated}
    do:
      cmd: python -m stages.curate_references ${key}
      deps: [data/checked, stages/curate_references.py, corpusmill/core, corpusmill/project, data/cards/inputs]
      params: ["sources.curated.${key}"]
      outs: ["data/cards/references/${key}.json"]

  curate:
    foreach: ${sources.curated}
    do:
      cmd: python -m stages.curate ${key}
      deps: [data/checked, requirements.txt, stages/curate.py, corpusmill/core, corpusmill/project,
             corpusmill/curate, "data/raw/${item.source}", "data/cards/references/${key}.json"]
      params: ["sources.curated.${key}"]
      outs: ["data/raw/${key}", "data/cards/sources/${key}.json"]
      metrics:
        - metrics/curate_${key}_info.json: {cache: false}

  pretrained:
    foreach: ${pretrained}
    do:
      cmd: python -m stages.pretrained ${key}
      deps: [data/checked, requirements.txt, stages/pretrained.py, corpusmill/core, corpusmill/project,
             corpusmill/tokens, corpusmill/ascii]
      params: ["pretrained.${key}"]
      outs: ["data/pretrained/${key}"]
      metrics:
        - metrics/pretrained_${key}_info.json: {cache: false}

  tokenizer:
    cmd: python -m stages.tokenizer
    deps: [data/checked, requirements.txt, stages/tokenizer.py, corpusmill/core, corpusmill/project,
           corpusmill/tokens, corpusmill/ascii, "data/raw/${tokenizer.source}", data/pretrained/gpt2]
    params: [tokenizer]
    outs: [data/tokenizer]
    metrics:
      - metrics/tokenizer_info.json: {cache: false}

  vocab_bundle:
    cmd: python -m stages.vocab_bundle
    deps: [data/checked, requirements.txt, stages/vocab_bundle.py, corpusmill/core, corpusmill/project,
           corpusmill/ascii, "data/raw/${vocab_bundle.source}"]
    params: [vocab_bundle]
    outs: [data/vocab_bundle]
    metrics:
      - metrics/vocab_bundle_info.json: {cache: false}

  holdout:
    foreach:
      test: {after: data/checked}
      train: {after: "${corpus.test_split}"}
    do:
      cmd: python -m stages.holdout ${key}
      deps: [data/checked, requirements.txt, stages/holdout.py, corpusmill/core, corpusmill/project,
             corpusmill/tokens, corpusmill/ascii, corpusmill/corpora,
             "data/raw/${windows.source}", "${windows.tokenizer}", "${item.after}"]
      params: [windows, "holdout.${key}_rows"]
      outs: ["data/${key}_tokens.npz", "data/origins/${key}_tokens.parquet"]
      metrics:
        - metrics/holdout_${key}_info.json: {cache: false}

  corpus:
    cmd: python -m stages.corpus
    deps: [data/checked, requirements.txt, stages/corpus.py, corpusmill/core, corpusmill/project,
           corpusmill/tokens, corpusmill/ascii, corpusmill/corpora,
           "data/raw/${windows.source}", "${windows.tokenizer}", "${corpus.test_split}", data/train_tokens.npz]
    params: [windows, corpus]
    outs: [data/corpus_300k.npz, data/origins/corpus_300k.parquet]
    metrics:
      - metrics/corpus_info.json: {cache: false}

  communication_card:
    foreach: ${communication.sources}
    do:
      cmd: python -m stages.card communication ${key}
      deps: [data/checked, stages/card.py, corpusmill/core, corpusmill/project, "data/raw/${key}"]
      outs: ["data/cards/communication/${key}.json"]

  communication:
    cmd: "python -m stages.communication # ${communication.sources}"
    deps: [data/checked, requirements.txt, stages/communication.py, corpusmill/core, corpusmill/project,
           corpusmill/tokens, corpusmill/ascii, corpusmill/corpora,
           data/cards/communication, "${communication.tokenizer}"]
    params: [communication]
    outs: [data/communication_corpus.pt, data/origins/communication_corpus.parquet]
    metrics:
      - metrics/communication_info.json: {cache: false}

  quality_card:
    foreach: ${quality.sources}
    do:
      cmd: python -m stages.card quality ${key}
      deps: [data/checked, stages/card.py, corpusmill/core, corpusmill/project, "data/raw/${key}"]
      outs: ["data/cards/quality/${key}.json"]

  quality:
    cmd: "python -m stages.quality # ${quality.sources}"
    deps: [data/checked, requirements.txt, stages/quality.py, corpusmill/core, corpusmill/project,
           corpusmill/tokens, corpusmill/ascii, corpusmill/corpora, data/cards/quality, "${quality.tokenizer}",
           "${quality.base}", data/origins/communication_corpus.parquet]
    params: [quality]
    outs: [data/quality_corpus.pt, data/origins/quality_corpus.parquet]
    metrics:
      - metrics/quality_info.json: {cache: false}

  sft_card:
    foreach: ${sft.sources}
    do:
      cmd: python -m stages.card sft ${key}
      deps: [data/checked, stages/card.py, corpusmill/core, corpusmill/project, "data/raw/${key}"]
      outs: ["data/cards/sft/${key}.json"]

  sft:
    cmd: "python -m stages.sft # ${sft.sources}"
    deps: [data/checked, requirements.txt, stages/sft.py, corpusmill/core, corpusmill/project,
           corpusmill/tokens, corpusmill/ascii, corpusmill/sft, corpusmill/sources/chats.py,
           corpusmill/sources/messages.py, data/cards/sft, "${sft.tokenizer}"]
    params: [sft]
    outs: [data/sft]
    metrics:
      - metrics/sft_info.json: {cache: false}

  shards:
    foreach: ${shards}
    do:
      cmd: python -m stages.shards ${key}
      deps: [data/checked, requirements.txt, stages/shards.py, corpusmill/core, corpusmill/project,
             corpusmill/tokens, corpusmill/ascii, corpusmill/corpora,
             "data/raw/${item.source}", "${item.tokenizer}"]
      params: ["shards.${key}"]
      outs: ["data/shards/${key}", "data/origins/shards/${key}.parquet"]
      metrics:
        - metrics/shards_${key}_info.json: {cache: false}

  report:
    cmd: python -m stages.report
    deps: [data/checked, requirements.txt, stages/report.py, corpusmill/core, corpusmill/project,
           corpusmill/tokens, corpusmill/ascii, corpusmill/corpora, corpusmill/sft/store.py,
           corpusmill/audit/report, corpusmill/audit/artifacts.py, corpusmill/audit/stored.py,
           corpusmill/audit/usage.py, data/cards/sources, data/origins,
           data/tokenizer, data/pretrained/gpt2, "${windows.tokenizer}", "${communication.tokenizer}",
           "${quality.tokenizer}", "${sft.tokenizer}", "${corpus.test_split}",
           data/test_tokens.npz, data/train_tokens.npz, data/corpus_300k.npz,
           data/communication_corpus.pt, data/quality_corpus.pt, data/sft,
           metrics/holdout_test_info.json, metrics/holdout_train_info.json, metrics/corpus_info.json,
           metrics/communication_info.json, metrics/quality_info.json, metrics/sft_info.json]
    params: [pretrained, shards, tokenizer.source, windows.tokenizer, communication.tokenizer,
             quality.tokenizer, sft.tokenizer]
    outs: [data/report.html]
    metrics:
      - metrics/report_info.json: {cache: false}
    plots:
      - metrics/token_coverage.csv:
          {cache: false, title: Token coverage of sft, x: log2_entries, y: sft, y_label: share of tokens}

  probe:
    foreach: ${probe}
    do:
      cmd: python -m stages.probe ${key}
      deps: [data/checked, requirements.txt, stages/probe.py, corpusmill/core, corpusmill/project,
             corpusmill/tokens, corpusmill/ascii, corpusmill/corpora, corpusmill/curate/words.py,
             corpusmill/sft/store.py, corpusmill/audit/probe, corpusmill/audit/artifacts.py,
             corpusmill/audit/stored.py, "${item.artifact}", "${item.tokenizer}", "data/raw/${item.source}"]
      params: ["probe.${key}"]
      metrics:
        - metrics/probe_${key}_info.json: {cache: false}
      plots:
        - metrics/probe_${key}_loss.csv: {cache: false, x: tokens, y: training_bits_per_byte}
