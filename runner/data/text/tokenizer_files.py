"""The files of a tokenizer, and the special tokens and chat template that they declare."""

__lazy_modules__ = ["huggingface_hub", "huggingface_hub.errors", "tokenizers"]

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from tokenizers import Tokenizer

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"


class TokenizerFiles:
    def __init__(self, name: str, requires_config: bool) -> None:
        """`name` is a Hub model, a tokenizer's JSON file, or a directory with a tokenizer.json.

        With `requires_config`, a tokenizer_config.json that is not cached and cannot be downloaded is an error.
        """
        self.requires_config = requires_config
        path = Path(name).expanduser()
        self.repository = None if path.exists() or path.suffix == ".json" else name
        if self.repository:
            path = Path(hf_hub_download(name, TOKENIZER))
        self.path = path / TOKENIZER if path.is_dir() else path
        self.tokenizer = Tokenizer.from_file(str(self.path))
        self.config = self._read_json("special_tokens_map.json") | self._read_json(TOKENIZER_CONFIG)

    def find_bos_id(self) -> int | None:
        """Return the token that the post-processor prepends, or the declared one unless `add_bos_token` is false."""
        if self.tokenizer.post_processor:
            sample = self.tokenizer.encode(self.tokenizer.id_to_token(0) or "a")
            if sample.sequence_ids[:1] == [None] and 0 in sample.sequence_ids:
                return sample.ids[0]
        return None if self.config.get("add_bos_token") is False else self.find_declared_id("bos_token")

    def read_chat_template(self) -> str | list[dict[str, str]] | None:
        """Return a Jinja template, or a list of named ones."""
        return self._read_text("chat_template.jinja") or self.config.get("chat_template")

    def find_declared_id(self, key: str) -> int | None:
        """The tokenizer's config takes precedence over the model's, also where its value is null."""
        if key not in self.config:
            model_config = self._read_json("config.json")
            values = (model_config.get("text_config") or {}) | model_config
            return find_added_token_id(values.get(f"{key}_id"), self.tokenizer)
        token = self.config[key]
        content = token["content"] if isinstance(token, dict) else token
        return self.tokenizer.token_to_id(content) if content else None

    def _read_json(self, filename: str) -> dict[str, Any]:
        try:
            return json.loads(self._read_text(filename) or "{}")
        except ValueError as error:
            raise ValueError(f"{filename} is not valid JSON: {error}") from error

    def _read_text(self, filename: str) -> str | None:
        if self.path.name != TOKENIZER:  # the other files in its directory describe another tokenizer
            return None
        path = self.path.with_name(filename)
        if self.repository:
            commit = self.path.parent.name
            if try_to_load_from_cache(self.repository, filename, revision=commit) is None:
                try:
                    hf_hub_download(self.repository, filename, revision=commit)
                except EntryNotFoundError as error:
                    is_unreachable = isinstance(error, LocalEntryNotFoundError)  # the repository may still have it
                    if is_unreachable and self.requires_config and filename == TOKENIZER_CONFIG:
                        raise OSError(
                            f"its {filename}, which declares the BOS and EOS tokens, is not cached and the Hub cannot"
                            " be reached. Run once online, or set dataset.special_tokens=guessed."
                        ) from error
                    return None
        return path.read_text(encoding="utf-8-sig") if path.is_file() else None


def find_added_token_id(token_ids: int | list[int] | None, tokenizer: Tokenizer) -> int | None:
    """Return the first of a model config's `token_ids` that is an added token.

    A config keeps its class's default ids unless its author set them, and those can be ordinary words.
    """
    added_tokens = tokenizer.get_added_tokens_decoder()
    candidates = token_ids if isinstance(token_ids, list) else [token_ids]
    return next((token_id for token_id in candidates if token_id in added_tokens), None)
