# WARC files to cleaned and deduplicated shards, with held-out text.
# corpusmill's docs/reference/curate.md explains each rule, and docs/reference/select.md the learned filter,
# which keeps the pages that are most like your examples.

sources:
  local:
    crawl:
      path: crawl  # WARC or WET files. Each page gives its main text and its url
    examples:
      path: examples  # some hundreds of texts of the kind that you want
  curated:
    clean:
      source: crawl
      keep_code: true  # the rules judge only prose, and leave code, formulas and paragraphs as they are
      language: [en]
      gopher_quality: true
      gopher_repetition: true
      c4: fineweb
      fineweb_quality: true
      dedup: near
      mask_emails: true
  selected:
    best: {source: clean, like: examples, keep: 0.5}   # DCLM kept 0.1 of a large crawl

# The validation part. Nothing trains on these documents or their near copies.
held_out: {clean: auto}             # a twentieth of the text, up to 200 documents; or a number

tokenizer:
  source: best
  vocab_size: auto                  # 8192, or what the text can fill; or a number

shards:
  pretrain:
    source: best
    tokenizer: data/tokenizer
    format: nanogpt                 # or llmc, megatron, nanochat
