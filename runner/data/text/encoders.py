"""Encodes text as UTF-8 bytes or with a Hugging Face tokenizer, and adds the tokens that delimit a document."""

import hashlib
import json
from pathlib import Path
from typing import Literal

import numpy as np

from runner.data.text.chat_markers import END_TOKENS, ChatMarkers
from runner.data.text.data import BYTE_VOCAB_SIZE, Tokens
from runner.data.text.tokenizer_files import TOKENIZER, TOKENIZER_CONFIG, TokenizerFiles
from runner.errors import UserError
from runner.system.files import compute_digest, write_text

# "guessed" ignores all declarations: the first of END_TOKENS ends a document, with no BOS token and no chat markers.
SpecialTokens = Literal["declared", "guessed"]

SOURCE_KEYS = ("name_or_path", "tokenizer_file", "special_tokens_map_file", "auto_map")  # paths and remote code


class ByteEncoder:
    name = cache_key = vocabulary_digest = "bytes"
    vocab_size = BYTE_VOCAB_SIZE
    dtype = np.dtype(np.uint8)
    end_tokens = np.frombuffer(b"\n", np.uint8)
    bos_token = eos_token = chat = None

    def encode(self, texts: list[str]) -> list[Tokens]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def add_delimiters(self, tokens: Tokens, text: str, starts_document: bool, ends_document: bool) -> Tokens:
        return np.concatenate([tokens, self.end_tokens]) if ends_document else tokens


class TokenizerEncoder:
    def __init__(self, name: str, special_tokens: SpecialTokens = "declared") -> None:
        """`name` is a Hub model, a tokenizer.json, or a directory that contains one."""
        self.name, self.special_tokens = name, special_tokens
        try:
            self.files = TokenizerFiles(name, requires_config=special_tokens == "declared")
            self.tokenizer = tokenizer = self.files.tokenizer
            self.cache_key = hashlib.sha256(tokenizer.to_str().encode()).hexdigest()
            tokenizer.no_padding()
            tokenizer.no_truncation()
            self.declared_eos_id, bos_id = self.files.find_declared_id("eos_token"), self.files.find_bos_id()
            self.chat_template = self.files.read_chat_template()
        except Exception as error:  # the Hub client's exceptions have no narrower common base class
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"Cannot load the tokenizer {name}: {cause}\n"
                "dataset.tokenizer takes a model's name on the Hub, a tokenizer.json, or bytes."
            ) from error
        tokenizer.encode_special_tokens = True  # so that a literal <|endoftext|> is ordinary text
        self.vocab_size = max(tokenizer.get_vocab().values()) + 1  # ids can have gaps
        self.dtype = np.min_scalar_type(self.vocab_size - 1)

        self.bos_id: int | None = None
        self.eos_id = guessed_eos_id = self._guess_eos_id(special_only=False)
        if special_tokens == "declared":
            candidates = (self.declared_eos_id, self._guess_eos_id(special_only=True), guessed_eos_id)
            self.eos_id = next((token_id for token_id in candidates if token_id is not None), None)
            self.bos_id = None if bos_id == self.eos_id else bos_id  # as in GPT-2, one token separates two documents
        self.bos_token, self.eos_token = self._get_token(self.bos_id), self._get_token(self.eos_id)
        self.chat: ChatMarkers | None = None
        if special_tokens == "declared" and self.chat_template:
            self.chat = ChatMarkers(tokenizer, str(self.chat_template), self._get_token(bos_id), self.eos_token)
        # The key changes only if the tokens differ from the guessed ones, so that existing cache entries stay valid.
        if (self.bos_id, self.eos_id, self.chat) != (None, guessed_eos_id, None):
            markers = self.chat and [self.chat.tokens, self.chat.pattern.pattern]
            self.cache_key += compute_digest([self.bos_id, self.eos_id, markers])
        self.end_tokens = self.encode(["\n"])[0] if self.eos_id is None else np.array([self.eos_id], self.dtype)

    @property
    def vocabulary_digest(self) -> str:
        return compute_digest(self.tokenizer.get_vocab())

    def encode(self, texts: list[str]) -> list[Tokens]:
        """Encode `texts` in parallel on all cores."""
        is_chat = [bool(self.chat and self.chat.is_chat(text)) for text in texts]
        tokens: dict[int, Tokens] = {}
        for chat_flag in set(is_chat):
            tokenizer = self.chat.tokenizer if self.chat and chat_flag else self.tokenizer
            indices = [index for index, flag in enumerate(is_chat) if flag == chat_flag]
            encodings = tokenizer.encode_batch_fast([texts[index] for index in indices], add_special_tokens=False)
            tokens.update(zip(indices, (np.array(encoding.ids, self.dtype) for encoding in encodings), strict=True))
        return [tokens[index] for index in range(len(texts))]

    def add_delimiters(self, tokens: Tokens, text: str, starts_document: bool, ends_document: bool) -> Tokens:
        """`tokens` encode `text`. A BOS or EOS token that a chat template has already written is not repeated."""
        parts = [tokens]
        if starts_document and self.bos_id is not None and self.bos_id not in tokens[:1]:
            parts.insert(0, np.array([self.bos_id], self.dtype))
        if ends_document and not self._is_terminated_chat(text):
            parts.append(self.end_tokens)
        return np.concatenate(parts)

    def save_files(self, directory: Path) -> None:
        """The saved tokenizer_config.json declares the special tokens in use, whichever file declared them."""
        config = {key: value for key, value in self.files.config.items() if key not in SOURCE_KEYS}
        values = {"bos_token": self.bos_token, "eos_token": self.eos_token, "chat_template": self.chat_template}
        config |= {key: value for key, value in values.items() if value}
        directory.mkdir(exist_ok=True)
        write_text(directory / TOKENIZER_CONFIG, json.dumps(config, indent=2))
        write_text(directory / TOKENIZER, self.tokenizer.to_str())  # last, so that it marks a complete directory

    def _is_terminated_chat(self, text: str) -> bool:
        if not self.chat or self.eos_token not in self.chat.tokens:
            return False
        return text.rstrip().endswith(str(self.eos_token)) and self.chat.is_chat(text)

    def _get_token(self, token_id: int | None) -> str | None:
        return None if token_id is None else self.tokenizer.id_to_token(token_id)

    def _guess_eos_id(self, special_only: bool) -> int | None:
        added_tokens = self.tokenizer.get_added_tokens_decoder().items()
        token_ids = {token.content: token_id for token_id, token in added_tokens if token.special or not special_only}
        return next((token_ids[token] for token in END_TOKENS if token in token_ids), None)


Encoder = ByteEncoder | TokenizerEncoder


def load_encoder(name: str, special_tokens: SpecialTokens = "declared") -> Encoder:
    return ByteEncoder() if name == "bytes" else TokenizerEncoder(name, special_tokens)
