"""A tiny chat model that has really learned a task, so that tests can tell good answers from swapped ones.

The task: `what of redfox and oldhat` is answered by `so redfox goes with oldhat`, in one of a few wordings.
The tokenizer takes any other text too, mostly byte by byte. The template has no form for calls or reasoning.
"""

import random

WORDS = [
    f"{colour}{thing}" for colour in ("red", "blue", "old", "new") for thing in ("fox", "hat", "sea", "elm")
]
QUESTIONS = ["tell me about {} and {}", "what of {} and {}"]
ANSWERS = ["well {} goes with {} indeed", "so {} goes with {}"]
CONTEXT = 512
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def toy_chats(count, seed=0):
    """Return chats of the task as rows with `messages`. The first 512 of a seed have different questions."""
    draw = random.Random(seed)
    asked = [(question, one, other) for question in QUESTIONS for one in WORDS for other in WORDS]
    draw.shuffle(asked)
    return [
        chat(question.format(*words), draw.choice(ANSWERS).format(*words))
        for question, *words in (asked[number % len(asked)] for number in range(count))
    ]


def swapped(chats):
    """Give each chat the answer of the next."""
    return [
        {"messages": [own["messages"][0], other["messages"][1]]}
        for own, other in zip(chats, chats[1:] + chats[:1], strict=True)
    ]


def chat(*texts):
    """Return a row in which the user and the assistant take turns."""
    return {
        "messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    }


def save_chat_model(folder, steps=150):
    """Train the model on the task, and save it with its tokenizer. The fixture `chat_model` does so once."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = _tokenizer()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, **sizes))
    rows = toy_chats(448, seed=99)
    # Some have no question, or the model would be lost without one, as no real model is.
    rows += [chat("", row["messages"][1]["content"]) for row in rows[:64]]
    texts = tokenizer.apply_chat_template([row["messages"] for row in rows], tokenize=False)
    ids = tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]
    is_header = ids == tokenizer.convert_tokens_to_ids("assistant")
    labels = ids.masked_fill((is_header.cumsum(1) == 0) | is_header | (ids == tokenizer.pad_token_id), -100)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    for _ in range(steps):
        batch = torch.randint(len(ids), (32,))
        model(ids[batch], labels=labels[batch]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _tokenizer():
    """Return a byte-level BPE in which each word of the task is one token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    markers = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [wording.format(word, word) for wording in QUESTIONS + ANSWERS for word in WORDS]
    texts += ["user", "assistant"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        texts, trainers.BpeTrainer(special_tokens=markers, initial_alphabet=alphabet, show_progress=False)
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=markers[0], eos_token=markers[2], chat_template=TEMPLATE
    )
