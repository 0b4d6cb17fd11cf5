"""The quick tokenizer against the reference, on pipelines that are built like those of the common families."""

from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from router.api.encoder import SHORT, Encoder
from tests.router.api import cards

WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PIECES = [
    *"aZé世7٣🦜.'/ \t\r\n\xa0\u0301\u017f\0",
    "'LL",
    " the",
    "2026",
    "<s>",
    "<|im_end|>",
    "<left>",
    "<word>",
    "<x>",
]


def smol():
    return Tokenizer.from_str(cards.smol().tokenizer)


def split_by(digits):
    tokenizer, words = smol(), pre_tokenizers.Split(Regex(WORDS % digits), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    return tokenizer


def llama3():
    tokenizer = split_by(r"\p{N}{1,3}")
    tokenizer.model.ignore_merges = True
    first = processors.TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), first])
    return tokenizer


def qwen():
    tokenizer = split_by(r"\p{N}")
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def llama2():
    tokenizer = Tokenizer.from_str(cards.sentencepiece().tokenizer)
    flagged = AddedToken("<left>", lstrip=True), AddedToken("<word>", single_word=True), AddedToken("<x>", rstrip=True)
    tokenizer.add_tokens(list(flagged))
    return tokenizer


def metaspace():
    tokenizer = llama2()
    tokenizer.normalizer, tokenizer.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


def suffixed():
    tokenizer = qwen()
    tokenizer.model.end_of_word_suffix = "s"
    return tokenizer


def wordpiece():
    return Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2}, unk_token="[UNK]"))


def saved_for_training():
    tokenizer = smol()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=8)
    return tokenizer


@cache
def pair(make):
    source = make().to_str()
    reference = Tokenizer.from_str(source)
    reference.no_truncation()
    reference.no_padding()
    return Encoder(Tokenizer.from_str(source), source), reference


@pytest.mark.parametrize("make", [smol, llama3, qwen, llama2, metaspace, suffixed, wordpiece, saved_for_training])
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(text=st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=30).map("".join), special=st.booleans())
@example(text="\U00040000", special=False)  # SmolLM2 has no token for its first byte
@example(text=" " * SHORT, special=True)
@example(text="\n " * (SHORT // 2), special=True)
@example(text="世" * SHORT, special=True)
@example(text="a b " * SHORT, special=True)
def test_every_text_gets_the_ids_of_the_reference(make, text, special):
    encode, reference = pair(make)
    assert encode(text, special) == reference.encode(text, add_special_tokens=special).ids


@pytest.mark.parametrize("make", [smol, llama3, qwen])
def test_the_common_families_go_the_quick_way(make):
    assert pair(make)[0].quick
