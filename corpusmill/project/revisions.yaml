# The revision of each kind of stage. DVC reruns a stage when its number rises, and for no other change to the library.
# Raise one when the stage's bytes change, through our code or a pinned library. tests/pipeline/golden.json holds us to it.
demo: 1
fetch: 2
ingest: 2
curate: 2
custom: 1
score: 1
selected: 1
mix: 1
held_out: 1
pretrained: 2
tokenizer: 3
vocab_bundle: 3
holdout: 2
corpus: 2
communication: 2
quality: 2
sft: 2
chat_sets: 1
shards: 2
compare: 2
probe: 2
report: 3
