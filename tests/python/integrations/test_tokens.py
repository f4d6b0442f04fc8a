"""A document tokenised in blocks has the tokens of the whole."""

import random

import pytest
import transformers
from tokenizers import Tokenizer as Core
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from ottava.tools.train.tokens import Tokenizer

WORDS = ["the", "quick", "naïve", "fox.", "1234567", "\n", "\n\n", "   ", "狐が跳ぶ", "</s>"]


def trained(kind, text):
    core = Core(models.BPE())
    if kind == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:  # as Llama 2's: a space goes in front, and merges may span words
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁")])
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["<s>", "</s>"])
    core.train_from_iterator([text], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.mark.parametrize("kind", ["bytes", "prefixed"])
@pytest.mark.parametrize("space", [" ", ""])
def test_blocks_change_no_token(kind, space):
    words = random.Random(0).choices(WORDS[:-1] if not space else WORDS[:3] + WORDS, k=4000)
    text = space.join(words) + "."
    tokenizer = trained(kind, text)
    runs = list(Tokenizer(tokenizer).encode(text[at : at + 700] for at in range(0, len(text), 700)))
    assert [token for run in runs for token in run] == [*tokenizer(text).input_ids, 1]
    assert max(map(len, runs)) < 2000
    assert not list(Tokenizer(tokenizer).encode([" \n" * 1000] * 3))
