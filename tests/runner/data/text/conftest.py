import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers


@pytest.fixture
def tokenizer(tmp_path):
    words = ["?", "the", " the", " cat", " sat", " on", " mat", "\n"]
    word_tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    word_tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\S+|\s"), "isolated")
    word_tokenizer.add_special_tokens(["<|endoftext|>"])  # gets id 8
    word_tokenizer.enable_truncation(4)  # must be ignored
    word_tokenizer.save(str(tmp_path / "tokenizer.json"))
    return str(tmp_path / "tokenizer.json")
