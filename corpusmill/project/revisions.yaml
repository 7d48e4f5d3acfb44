# The revision of each kind of stage. DVC reruns a stage when its number rises, and for no other change to the library.
# Raise one when the stage's bytes change, through our code or a pinned library. tests/pipeline/golden.json holds us to it.
demo: 1
fetch: 4
download: 1
ingest: 4
curate: 4
custom: 3
score: 3
selected: 3
mix: 3
held_out: 3
set_aside: 3
pretrained: 2
tokenizer: 4
vocab_bundle: 4
holdout: 4
corpus: 4
communication: 3
quality: 3
sft: 4
chat_sets: 3
shards: 4
compare: 4
probe: 2
report: 5
