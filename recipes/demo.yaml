# The demo recipe: it downloads no dataset.
# corpusmill's docs/reference/settings.md explains every setting. Any section may be left out.
# Every budget is a promise: a source that runs out first is an error. null takes all.

sources:
  # Hugging Face datasets. The `full` recipe has examples.
  hub: {}
  # Files or folders. To use your own data, change a path.
  local:
    speeches: {path: data/demo/speeches.jsonl, shuffle: {seed: 42, buffer: 30000}}
    chats: {path: data/demo/chats.jsonl}
    package: {path: corpusmill, include: ["**/*.py"]}
    scripts: {path: stages, include: ["**/*.py"]}
    docs: {path: docs, include: ["**/*.md"]}
    readme: {path: README.md}
  # Cleaned copies of other sources, such as clean: {source: speeches, dedup: near}
  curated: {}

# Published tokenizers, saved to data/pretrained/NAME.
pretrained:
  gpt2: {repo: openai-community/gpt2, revision: 607a30d783dfa663caf39e06633721c8d4cfcd7e}

tokenizer:
  source: speeches
  vocab_size: 8192
  documents: null
  special_tokens: ["<|pad|>", "<|bos|>", "<|eos|>", "<|unk|>", "<|im_start|>", "<|im_end|>"]

vocab_bundle:
  source: speeches
  vocab_size: 2000
  bpe_train_chars: null
  final_token_budget: null
  max_examples: null
  min_pair_count: 5
  token_prior_clip: 3.0
  pair_prior_clip: 3.0
  pair_prior_baseline: valid        # or all

# Shared by holdout and corpus.
windows:
  source: speeches
  tokenizer: data/pretrained/gpt2   # or data/tokenizer, data/vocab_bundle, or your own file
  seq_len: 128
  max_test_overlap: 0.5             # share of a window's 13-grams; null drops identical rows only

holdout:
  test_rows: 500
  train_rows: 1000

corpus:
  rows: 6000
  test_split: data/test_tokens.npz  # or your own .npz

communication:
  sources: {chats: 1, speeches: 1}  # name: times repeated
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
  sources: {chats: 1.0}             # name: weight
  tokenizer: data/tokenizer
  template: auto                    # the tokenizer's own; or chatml, tags
  block_size: 1024
  too_long: drop_turns              # or drop
  validation_fraction: 0.02
  seed: 42

# Flat token files for existing trainers, saved to data/shards/NAME.
shards:
  pretrain: {source: speeches, tokenizer: data/tokenizer, format: nanogpt, validation_tokens: 100000}

# Tiny training runs that score an artifact. None runs by default; see corpusmill's docs/reference/probe.md.
probe: {}
