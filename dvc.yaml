# The pipeline, top to bottom. `corpusmill sync` writes its stanzas from params.yaml, and keeps your own
# stages and comments. Run it when `check` asks you to, or when DVC can't find a key that you have removed.

artifacts:
  tokenizer: {path: data/tokenizer, type: tokenizer, desc: A byte-level BPE that AutoTokenizer loads}
  vocab-bundle:
    path: data/vocab_bundle
    type: tokenizer
    desc: An ASCII vocabulary with token and pair priors
  test-split: {path: data/test_tokens.npz, type: dataset, desc: Held-out windows of token ids}
  train-split: {path: data/train_tokens.npz, type: dataset, desc: The first windows of the corpus}
  corpus:
    path: data/corpus_300k.npz
    type: dataset
    desc: Training windows that are disjoint from the test split
  communication:
    path: data/communication_corpus.pt
    type: dataset
    desc: Dialogue and prose as one token stream
  quality:
    path: data/quality_corpus.pt
    type: dataset
    desc: A token stream with this project's code and docs added
  sft: {path: data/sft, type: dataset, desc: Chats with assistant-only loss masks}
  shards:
    path: data/shards
    type: dataset
    desc: Token files for existing trainers, a folder for each entry

plots:
  - Token coverage of the corpora:
      x: log2_entries
      y_label: share of tokens
      y: {metrics/token_coverage.csv: [corpus, communication, quality]}

stages:
  check:
    cmd: python -m stages.check
    always_changed: true
    outs:
      - data/checked: {cache: false}
      - data/cards/ignored.txt: {persist: true}

  demo:
    cmd: python -m stages.demo
    deps: [stages/demo.py, data/checked]
    params:
      - corpusmill/project/revisions.yaml: [demo]
    outs: [data/demo]
    metrics:
      - metrics/demo_info.json: {cache: false}

  fetch:
    foreach: ${sources.hub}
    do:
      cmd: python -m stages.fetch ${key}
      deps: [stages/fetch.py, data/checked]
      params: ["sources.hub.${key}", {corpusmill/project/revisions.yaml: [fetch]}]
      outs: ["data/raw/${key}", "data/cards/sources/${key}.json"]
      metrics:
        - metrics/fetch_${key}_info.json: {cache: false}

  ingest:
    foreach: ${sources.local}
    do:
      cmd: python -m stages.ingest ${key}
      deps: [stages/ingest.py, data/checked, "${item.path}", data/cards/ignored.txt]
      params: ["sources.local.${key}", {corpusmill/project/revisions.yaml: [ingest]}]
      outs: ["data/raw/${key}", "data/cards/sources/${key}.json"]
      metrics:
        - metrics/ingest_${key}_info.json: {cache: false}

  curate:
    foreach: ${sources.curated}
    do:
      cmd: python -m stages.curate ${key}
      deps: [stages/curate.py, data/checked, "data/raw/${item.source}"]
      params: ["sources.curated.${key}", {corpusmill/project/revisions.yaml: [curate]}]
      outs: ["data/raw/${key}", "data/cards/sources/${key}.json"]
      metrics:
        - metrics/curate_${key}_info.json: {cache: false}

  set_aside:
    cmd: python -m stages.set_aside --sets-2e703c4f
    deps:
      - stages/set_aside.py
      - data/checked
      - data/raw/${windows.source}
      - data/raw/${shards.pretrain.source}
      - data/raw/chats
      - set_aside.json
    params:
      - windows.source
      - windows.seq_len
      - holdout.test_rows
      - sft.validation_fraction
      - shards.pretrain.source
      - shards.pretrain.validation_tokens
      - corpusmill/project/revisions.yaml: [set_aside]
    outs: [data/set_aside]
    metrics:
      - metrics/set_aside_info.json: {cache: false}

  pretrained:
    foreach: ${pretrained}
    do:
      cmd: python -m stages.pretrained ${key}
      deps: [stages/pretrained.py, data/checked]
      params: ["pretrained.${key}", {corpusmill/project/revisions.yaml: [pretrained]}]
      outs: ["data/pretrained/${key}"]
      metrics:
        - metrics/pretrained_${key}_info.json: {cache: false}

  tokenizer:
    cmd: python -m stages.tokenizer --pretrained.gpt2
    deps: [stages/tokenizer.py, "data/raw/${tokenizer.source}", data/pretrained/gpt2]
    params: [tokenizer, {corpusmill/project/revisions.yaml: [tokenizer]}]
    outs: [data/tokenizer]
    metrics:
      - metrics/tokenizer_info.json: {cache: false}

  vocab_bundle:
    cmd: python -m stages.vocab_bundle
    deps: [stages/vocab_bundle.py, data/checked, "data/raw/${vocab_bundle.source}"]
    params: [vocab_bundle, {corpusmill/project/revisions.yaml: [vocab_bundle]}]
    outs: [data/vocab_bundle]
    metrics:
      - metrics/vocab_bundle_info.json: {cache: false}

  holdout:
    foreach:
      test: {deps: ["data/raw/${windows.source}"], keys: [holdout.test_rows]}
      train: {deps: ["${corpus.test_split}"], keys: [holdout.train_rows]}
    do:
      cmd: python -m stages.holdout ${key} --set_aside
      deps:
        - stages/holdout.py
        - data/raw/${windows.source}
        - ${windows.tokenizer}
        - data/set_aside
        - ${item.deps[0]}
      params: [windows, "${item.keys[0]}", {corpusmill/project/revisions.yaml: [holdout]}]
      outs: ["data/${key}_tokens.npz", "data/origins/${key}_tokens.parquet"]
      metrics:
        - metrics/holdout_${key}_info.json: {cache: false}

  corpus:
    cmd: python -m stages.corpus --holdout --set_aside
    deps:
      - stages/corpus.py
      - ${corpus.test_split}
      - data/raw/${windows.source}
      - ${windows.tokenizer}
      - data/train_tokens.npz
      - data/set_aside
    params: [windows, corpus, {corpusmill/project/revisions.yaml: [corpus]}]
    outs: [data/corpus_300k.npz, data/origins/corpus_300k.parquet]
    metrics:
      - metrics/corpus_info.json: {cache: false}

  communication:
    cmd: python -m stages.communication ${communication.sources} --set_aside
    deps:
      - stages/communication.py
      - ${communication.tokenizer}
      - data/raw/chats
      - data/raw/speeches
      - data/set_aside
    params: [communication, {corpusmill/project/revisions.yaml: [communication]}]
    outs: [data/communication_corpus.pt, data/origins/communication_corpus.parquet]
    metrics:
      - metrics/communication_info.json: {cache: false}

  quality:
    cmd: python -m stages.quality ${quality.sources} --communication --set_aside
    deps:
      - stages/quality.py
      - ${quality.tokenizer}
      - ${quality.base}
      - data/origins/communication_corpus.parquet
      - data/raw/docs
      - data/raw/package
      - data/raw/readme
      - data/raw/scripts
      - data/set_aside
    params: [quality, {corpusmill/project/revisions.yaml: [quality]}]
    outs: [data/quality_corpus.pt, data/origins/quality_corpus.parquet]
    metrics:
      - metrics/quality_info.json: {cache: false}

  sft:
    cmd: python -m stages.sft ${sft.sources} --set_aside
    deps: [stages/sft.py, "${sft.tokenizer}", data/raw/chats, data/set_aside]
    params: [sft, {corpusmill/project/revisions.yaml: [sft]}]
    outs: [data/sft]
    metrics:
      - metrics/sft_info.json: {cache: false}

  shards:
    foreach: ${shards}
    do:
      cmd: python -m stages.shards ${key} --set_aside
      deps: [stages/shards.py, "data/raw/${item.source}", "${item.tokenizer}", data/set_aside]
      params: ["shards.${key}", {corpusmill/project/revisions.yaml: [shards]}]
      outs:
        - data/shards/${key}: {persist: true}
        - data/origins/shards/${key}.parquet: {persist: true}
      metrics:
        - metrics/shards_${key}_info.json: {cache: false, persist: true}

  probe:
    foreach: ${probe}
    do:
      cmd: python -m stages.probe ${key}
      deps:
        - stages/probe.py
        - data/checked
        - ${item.artifact}
        - ${item.tokenizer}
        - data/raw/${item.source}
      params: ["probe.${key}", {corpusmill/project/revisions.yaml: [probe]}]
      metrics:
        - metrics/probe_${key}_info.json: {cache: false}
      plots:
        - metrics/probe_${key}_loss.csv: {cache: false, x: tokens, y: training_bits_per_byte}

  report:
    cmd: python -m stages.report --pretrained --tokenizer --holdout --corpus --communication --quality --sft --shards
    deps:
      - stages/report.py
      - data/cards/sources
      - data/origins
      - data/pretrained/gpt2
      - data/tokenizer
      - metrics/tokenizer_info.json
      - ${windows.tokenizer}
      - data/test_tokens.npz
      - metrics/holdout_test_info.json
      - ${corpus.test_split}
      - data/train_tokens.npz
      - metrics/holdout_train_info.json
      - data/corpus_300k.npz
      - metrics/corpus_info.json
      - ${communication.tokenizer}
      - data/communication_corpus.pt
      - metrics/communication_info.json
      - ${quality.tokenizer}
      - data/quality_corpus.pt
      - metrics/quality_info.json
      - ${sft.tokenizer}
      - data/sft
      - metrics/sft_info.json
      - data/set_aside
    params:
      - pretrained
      - tokenizer.source
      - windows
      - corpus.test_split
      - communication.tokenizer
      - quality.tokenizer
      - quality.base
      - sft.tokenizer
      - shards
      - corpusmill/project/revisions.yaml: [report]
    outs: [data/report.html]
    metrics:
      - metrics/report_info.json: {cache: false}
    plots:
      - metrics/token_coverage.csv:
          cache: false
          title: Token coverage of sft
          x: log2_entries
          y_label: share of tokens
          y: sft
