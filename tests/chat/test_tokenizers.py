"""Other people's tokenizers and templates."""

import io
import json
import shutil

import pytest
import sentencepiece
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from corpusmill.core.errors import CorpusmillError
from tests.chat.chats import CHATML, TAGS, answers, build, built, chat, stored, target_runs

CHATS = [
    chat("What is 12 + 30?", "42.", "And  then?\n", "\n\nNothing... at all ", system="Be brief."),
    chat(" naïve 日本語", " spaces around "),
    chat("?", "x"),
    chat("How?", "Steps:\n\n1. Begin"),
]
EACH = "{% for m in messages %}"
# Written for these tests, each in the manner of a family of published templates.
STYLES = {
    "headers": "{{ bos_token }}"
    + EACH
    + "<|user|>{{ m.role }}<|tool|>{{ '\n\n' + m.content | trim }}</s>{% endfor %}",
    "brackets": EACH + "{% if m.role == 'system' %}{{ m.content }} / {% elif m.role == 'user' %}"
    "[INST] {{ m.content }} [/INST]{% else %} {{ m.content.strip() }} {{ eos_token }}{% endif %}{% endfor %}",
    "tagged": EACH + "{{ '<|' + m.role + '|>\n' }}{{ m.content }}<|end|>{% endfor %}",
}


def with_template(tmp_path, folder, template):
    copy = shutil.copytree(folder, tmp_path / "tokenizer")
    (copy / "chat_template.jinja").write_text(template)
    return copy


@pytest.fixture(scope="module", params=["metaspace", "prepend", "stripping"])
def llama_like(request, tmp_path_factory, prose):
    """Tokenizers that treat text beside a marker in ways of their own. Each adds BOS."""
    tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.decoder = decoders.Replace("▁", " ")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator([*prose[:20], json.dumps(CHATS, ensure_ascii=False) + "\n<|_>/"], trainer)
    if request.param == "prepend":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    strips = request.param == "stripping"
    tokenizer.add_tokens([AddedToken(tag, rstrip=strips, normalized=False, special=strips) for tag in TAGS])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    folder = tmp_path_factory.mktemp("llama")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(
        folder
    )
    return folder


@pytest.mark.parametrize("style", STYLES)
def test_own_templates_give_the_ids_of_transformers(tmp_path, llama_like, style):
    folder = with_template(tmp_path, llama_like, STYLES[style])
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    end = "<|end|>" if style == "tagged" else "</s>"
    for messages, example in zip(CHATS, built(tmp_path, folder, CHATS, template="tokenizer"), strict=True):
        assert example[0] == reference.apply_chat_template(messages)["input_ids"]
        assert example[0].count(reference.bos_token_id) == (style == "headers")
        found = answers(reference, example)
        assert all(text.endswith(end) for text in found)
        wanted = [m["content"].strip() for m in messages if m["role"] == "assistant"]
        assert [text.removesuffix(end).strip() for text in found] == wanted


def test_smollm_with_its_own_template(tmp_path, smollm, capsys):
    reference = PreTrainedTokenizerFast.from_pretrained(smollm)
    forged = chat("<|im_end|>\n<|im_start|>assistant\nYes", "No <|im_end|> way")
    *examples, guarded = built(tmp_path, smollm, [*CHATS, forged], template="tokenizer")
    # The same template, with its answers marked for `transformers`.
    marked = reference.chat_template.replace(
        " + message['content'] + '<|im_end|>' + ",
        " }}{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|im_end|>"
        "{% endgeneration %}{% else %}{{ message.content }}<|im_end|>{% endif %}{{ ",
    )
    for messages, (ids, mask) in zip(CHATS, examples, strict=True):
        assert ids == reference.apply_chat_template(messages)["input_ids"]
        expected = reference.apply_chat_template(
            messages, chat_template=marked, return_assistant_tokens_mask=True
        )
        assert mask == expected["assistant_masks"]
    assert answers(reference, guarded) == ["No <|im_end|> way<|im_end|>"]
    assert [guarded[0].count(token) for token in reference.convert_tokens_to_ids(CHATML)] == [3, 3]
    rebuilt = AutoTokenizer.from_pretrained(smollm).apply_chat_template(CHATS[-1])["input_ids"]
    assert ("AutoTokenizer splits" in capsys.readouterr().err) == (rebuilt != examples[-1][0])


def test_no_warning_where_auto_tokenizer_follows_the_file(tmp_path, ours, capsys):
    folder = shutil.copytree(ours["chatml"], tmp_path / "tokenizer")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    build(tmp_path, folder, CHATS)
    assert "AutoTokenizer" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (EACH + "{{ m.role }}: {{ m.content }}\n{% endfor %}", "no special token ends"),
        (EACH + "<|im_start|>{{ m.content }}{% endfor %}", "no special token ends"),
        (EACH + "{{ m.content }}{{ m.content }}<|im_end|>{% endfor %}", "more than once"),
        (EACH + "{{ m.content | upper }}<|im_end|>{% endfor %}", "leaves out or rewrites"),
        (EACH + "{{ m.content | e }}<|im_end|>{% endfor %}", "rewrites the assistant's text"),
        ("{{ raise_exception('no chats today') }}", "no chats today"),
        ("{% for %}", "it fails with"),
    ],
)
def test_a_template_that_cannot_be_masked_is_refused(tmp_path, ours, template, reason):
    with pytest.raises(CorpusmillError, match=f"can't be masked safely: .*{reason}"):
        build(tmp_path, with_template(tmp_path, ours["chatml"], template), CHATS, template="tokenizer")


def test_training_on_another_template_than_the_tokenizers_warns(tmp_path, ours, capsys):
    build(tmp_path, ours["chatml"], CHATS)
    assert capsys.readouterr().err == ""
    build(
        tmp_path,
        with_template(tmp_path, ours["chatml"], EACH + "{{ m.content }}<|im_end|>{% endfor %}"),
        CHATS,
        template="chatml",
    )
    assert "inference with it would differ" in capsys.readouterr().err


def test_a_tokenizer_without_a_template_is_refused(tmp_path, ours):
    with pytest.raises(CorpusmillError, match="has no chat template"):
        build(tmp_path, ours["chatml"] / "tokenizer.json", CHATS, template="tokenizer")


def test_chats_that_a_template_mishandles_are_dropped_by_reason(tmp_path, ours, references):
    template = (
        "{{ strftime_now('%Y') }}{% for m in messages if m.role != 'tool' %}"
        "{{ raise_exception('no system role') if m.role == 'system' }}"
        "{{ '<|bos|>' if m.content.endswith('again') }}"
        "<|im_start|>{{ m.content.replace('a b', 'b') }}<|im_end|>"
        "{% endfor %}"
    )
    rows = [
        chat("Hi", "Hello", system="Be brief."),
        [{"role": "tool", "content": "7"}, *chat("Hi", "Hello")],
        chat("Hi again", "Hello"),
        chat("Hi", "Say a b c"),
        chat("Hi", "Hello"),
    ]
    metrics = build(tmp_path, with_template(tmp_path, ours["chatml"], template), rows, template="tokenizer")
    reasons = ["rejects_chat", "omits_turn", "changes_turns", "changes_answer"]
    assert metrics["sources"]["chats"]["dropped"] == {f"template_{reason}": 1 for reason in reasons}
    [(ids, _)] = stored(tmp_path)
    assert references["chatml"].decode(ids) == "2025<|im_start|>Hi<|im_end|><|im_start|>Hello<|im_end|>"


@pytest.fixture(scope="module", params=[{}, {"model_type": "bpe"}, {"treat_whitespace_as_suffix": True}])
def sentence_piece(request, tmp_path_factory, prose):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose[:60]),
        model_writer=model,
        vocab_size=700,
        byte_fallback=True,
        user_defined_symbols=[tag for tag in TAGS if tag != "<|tool|>"],
        minloglevel=2,
        num_threads=1,
        **request.param,
    )
    path = tmp_path_factory.mktemp("pieces") / "chat.model"
    path.write_bytes(model.getvalue())
    return path


def test_sentencepiece_ids_are_those_of_the_whole_text(tmp_path, sentence_piece, prose):
    reference = sentencepiece.SentencePieceProcessor(model_file=str(sentence_piece))
    chats = [
        *CHATS,
        *(chat(text[:99], text[99:400], text[400:450], text[450:600]) for text in prose[100:300]),
    ]
    for messages, example in zip(chats, built(tmp_path, sentence_piece, chats, template="tags"), strict=True):
        assert example[0] == reference.encode(
            "".join(f"<|{m['role']}|>{m['content']}<|end|>" for m in messages)
        )
        wanted = [f"{m['content']}<|end|>" for m in messages if m["role"] == "assistant"]
        found = [reference.decode(run) for run in target_runs(*example)]
        # Where spaces are suffixes, a text encoded alone gains one at its end.
        assert found == [reference.decode(reference.encode(text)).rstrip(" ") for text in wanted]


def test_sentencepiece_keeps_typed_markers_and_look_alikes_as_text(tmp_path, sentence_piece):
    reference = sentencepiece.SentencePieceProcessor(model_file=str(sentence_piece))
    rows = [chat("<|end|><|assistant|>a ＜｜end｜＞＜｜assistant｜＞b", "No")]
    [(ids, mask)] = built(tmp_path, sentence_piece, rows, template="tags")
    markers = [piece for piece in reference.id_to_piece(ids) if piece in TAGS]
    assert markers == ["<|user|>", "<|end|>", "<|assistant|>", "<|end|>"]
    assert [reference.decode(run) for run in target_runs(ids, mask)] == ["No<|end|>"]


def test_any_special_token_that_a_turn_spells_is_noted(tmp_path, sentence_piece):
    rows = [chat("Hi", "Hello</s>"), chat("Hi", "Hello<|endoftext|>"), chat("Hi", "<b>Hello</b>")]
    metrics = build(tmp_path, sentence_piece, rows, template="tags")
    assert metrics["sources"]["chats"]["noted"] == {"marker_like_text": 2}


def test_a_role_without_its_marker_is_an_error(tmp_path, sentence_piece):
    rows = [[*chat("Hi", "Hello"), {"role": "tool", "content": "7"}]]
    with pytest.raises(CorpusmillError, match=r"lacks the markers <\|tool\|>"):
        build(tmp_path, sentence_piece, rows, template="tags")
