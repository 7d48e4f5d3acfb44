# The full recipe: it reads four datasets from the Hugging Face Hub.
# corpusmill's docs/reference/settings.md explains every setting. Any section may be left out.
# Every budget is a promise: a source that runs out first is an error. null takes all.

sources:
  # Hugging Face datasets. `corpusmill pin` replaces each `main` by its commit.
  hub:
    openwebtext:
      dataset: Skylion007/openwebtext
      config: plain_text
      split: train
      revision: main
      max_documents: 340000         # more than corpus.rows, since short and repeated documents go
      shuffle: {seed: 42, buffer: 30000}
    fineweb_edu:
      dataset: HuggingFaceFW/fineweb-edu
      config: sample-10BT           # which spans the crawls; the first rows of `default` are all from 2013
      split: train
      revision: main
      max_documents: 52000          # more than tokenizer.documents, since held-out ones go
    fineweb_10bt:
      dataset: HuggingFaceFW/fineweb-edu
      config: sample-10BT
      split: train
      revision: main
      max_documents: 84000
    smoltalk:
      dataset: HuggingFaceTB/smol-smoltalk
      config: default
      split: train
      revision: main
      max_documents: 50000
  # Files or folders. These are the project's own code and docs, for `quality`.
  local:
    package: {path: corpusmill, include: ["**/*.py"]}
    scripts: {path: stages, include: ["**/*.py"]}
    docs: {path: docs, include: ["**/*.md"]}
    readme: {path: README.md}
  # Cleaned copies of other sources, such as clean: {source: openwebtext, dedup: near}
  curated: {}

# The validation part of the shards. Nothing trains on these documents or their near copies.
held_out: {fineweb_edu: 200}

# Published tokenizers, saved to data/pretrained/NAME.
pretrained:
  gpt2: {repo: openai-community/gpt2, revision: 607a30d783dfa663caf39e06633721c8d4cfcd7e}

tokenizer:
  source: fineweb_edu
  vocab_size: 8192
  documents: 50000
  special_tokens: ["<|pad|>", "<|bos|>", "<|eos|>", "<|unk|>", "<|im_start|>", "<|im_end|>"]

vocab_bundle:
  source: fineweb_10bt
  vocab_size: 2000
  bpe_train_chars: 100000000
  final_token_budget: 100000000
  max_examples: null
  min_pair_count: 5
  token_prior_clip: 3.0
  pair_prior_clip: 3.0
  pair_prior_baseline: valid        # or all

# Shared by holdout and corpus.
windows:
  source: openwebtext
  tokenizer: data/pretrained/gpt2   # or data/tokenizer, data/vocab_bundle, or your own file
  seq_len: 128
  max_test_overlap: 0.5             # share of a window's 13-grams; null drops identical rows only

holdout:
  test_rows: 2000
  train_rows: 10000

corpus:
  rows: 300000
  test_split: data/test_tokens.npz  # or your own .npz

communication:
  sources: {smoltalk: 1}            # name: times repeated
  tokenizer: data/pretrained/gpt2
  min_chars: 0
  max_chars: null                   # cuts each document

quality:
  base: data/communication_corpus.pt
  sources: {package: 3, scripts: 3, docs: 3, readme: 3}
  tokenizer: data/pretrained/gpt2
  shuffle: documents                # or none, tokens
  seed: 42

sft:
  sources: {smoltalk: 1.0}          # name: weight
  tokenizer: data/tokenizer
  template: auto                    # the tokenizer's own; or chatml, tags
  block_size: 2048
  too_long: drop_turns              # or drop
  validation_fraction: 0.02
  seed: 42

# Flat token files for existing trainers, saved to data/shards/NAME.
shards:
  pretrain: {source: fineweb_edu, tokenizer: data/tokenizer, format: nanogpt}

# Tiny training runs that score an artifact. None runs by default; see corpusmill's docs/reference/probe.md.
probe: {}
