"""Grammars under a tokenizer like Llama 2's: a text opens with a space, and a letter has a byte token as its twin."""

import pytest
from grpo_recipes.common.grammar import Grammar
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.weights.loading import load_chat
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

LABELS = ["1", "10", "top", "top_up", "日本"]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    merges = [("▁", "t"), ("▁t", "o"), ("▁to", "p"), ("▁", "{")]
    pieces = ["<unk>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", *map(chr, range(33, 127))]
    vocabulary = {piece: n for n, piece in enumerate([*pieces, *map("".join, merges)])}
    inner = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    inner.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", unk_token="<unk>")
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("pieces"))
    LlamaConfig(eos_token_id=1).save_pretrained(folder)
    return load_chat(str(folder), Settings())


@pytest.mark.parametrize(
    ("grammar", "text"),
    [*((Grammar.one_of(LABELS), label) for label in LABELS), (Grammar.of_schema({"type": "object"}), '{"a": 1}')],
)
def test_a_reply_is_allowed_as_the_tokenizer_spells_it(chat, grammar, text):
    tokens = (*chat.encode(text), chat.end_id)
    sets = chat.grammars.allowed_at(grammar, tokens)
    assert all(allowed.mask(len(chat.tokenizer))[token] for allowed, token in zip(sets, tokens, strict=True))
    assert chat.decode(tokens) == text


def test_a_label_still_has_one_spelling(chat):
    tokens = (*chat.encode("top_up"), chat.end_id)
    assert [allowed.count for allowed in chat.grammars.allowed_at(Grammar.one_of(LABELS), tokens)] == [2, 2, 1, 1, 1]
