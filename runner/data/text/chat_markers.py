"""Recognises text that a chat template rendered, and parses the special tokens that the template writes."""

__lazy_modules__ = ["tokenizers"]

import json
import re
from functools import cached_property

from tokenizers import Tokenizer

# Common end-of-text spellings. They occur in plain text too, so they do not identify a chat.
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
TURN_TAG = re.compile(r"<[|｜][^\s<>'\"{}]+[|｜]>|\[/?[A-Z_]{3,}\]")
ROLE_TOKENS = ("<|system|>", "<|user|>", "<|assistant|>")  # a template can concatenate these from a message's role


class ChatMarkers:
    def __init__(self, tokenizer: Tokenizer, template: str, bos_token: str | None, eos_token: str | None) -> None:
        special_tokens = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
        literals = {token for token in special_tokens if token in template or token in ROLE_TOKENS}
        variables = {"bos_token": bos_token, "eos_token": eos_token}
        self.tokens = sorted(literals | {token for name, token in variables.items() if token and name in template})
        # A turn marker need not be a token: Llama 2's [INST] and Zephyr's <|user|> are ordinary text.
        markers = (literals | set(TURN_TAG.findall(template))) - {*END_TOKENS, "<s>"}
        patterns = [re.escape(marker) for marker in sorted(markers)]
        if bos_token in self.tokens and bos_token not in END_TOKENS:
            patterns.append(rf"\A{re.escape(bos_token)}")
        self.pattern = re.compile("|".join(patterns) or "(?!)")
        self._plain_tokenizer = tokenizer

    def is_chat(self, text: str) -> bool:
        return self.pattern.search(text) is not None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """A copy that matches `tokens` in its input. `encode_special_tokens` skips only tokens flagged as special."""
        definition = json.loads(self._plain_tokenizer.to_str())
        for token in definition["added_tokens"]:
            token["special"] &= token["content"] not in self.tokens
        tokenizer = Tokenizer.from_str(json.dumps(definition))
        tokenizer.encode_special_tokens = True
        return tokenizer
