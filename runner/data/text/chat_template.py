"""Renders a conversation with a tokenizer's chat template, and finds the tokens of its responses.

Few templates mark their responses with `{% generation %}`, and those that do disagree about the turn's header and its
end. So the markers are ignored, and a response is located by rendering the conversation with a placeholder for it.
"""

__lazy_modules__ = ["jinja2", "jinja2.sandbox", "tokenizers"]

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import numpy as np
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray
from tokenizers import Tokenizer, normalizers

from runner.data.text.chat_markers import TURN_TAG
from runner.data.text.conversations import Conversation, Message
from runner.data.text.encoders import Encoder, TokenizerEncoder

Span = tuple[int, int]  # of characters
MaskedTokens = NDArray[np.integer]  # (tokens,): the id of a response's token, and the complement, ~id, of any other

DEFAULT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role | capitalize + ':\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)
BYTE_EOS_TOKEN = "\x03"  # ASCII's end of text. The newline that ends a document also occurs within responses.
TEMPLATE_DATE = datetime(2025, 1, 1)  # what `strftime_now` formats, so that the tokens are the same on every day
PLACEHOLDER, ESCAPE = "\ufdd0", "\ufdd1"  # Unicode noncharacters, which are reserved for a program's internal use
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
SAMPLE_MESSAGES = [{"role": role, "content": "text"} for role in ("user", "assistant") * 2]


class ChatTemplate:
    def __init__(self, encoder: Encoder) -> None:
        """If `encoder` has no template, it gets `DEFAULT_TEMPLATE`, which is then exported with it."""
        self.tokenizer: Tokenizer | None = None
        self.variables: dict[str, Any] = {"eos_token": BYTE_EOS_TOKEN}
        self.source, added_tokens = DEFAULT_TEMPLATE, {BYTE_EOS_TOKEN: True}
        if isinstance(encoder, TokenizerEncoder):
            self.source, self.variables = _read_template(encoder)
            self.tokenizer = _copy_tokenizer(encoder.tokenizer)
            added_tokens = {
                token.content: token.special for token in self.tokenizer.get_added_tokens_decoder().values()
            }
        self.eos_token: str = self.variables["eos_token"]
        self.template = _compile_template(self.source)

        turn_text = self._render(SAMPLE_MESSAGES[:3], {})
        turn_tags = set(TURN_TAG.findall(self.source + turn_text))
        self.marker_tokens = tuple(
            {self.eos_token, *(token for token in added_tokens if token in self.source or token in turn_text)}
        )
        self.marker_pattern = _compile_alternatives({*self.marker_tokens, *turn_tags})
        # In a message, a special token stays text, unless the template has it only for content, as some have <think>.
        control_tokens = turn_tags | {token for token, is_special in added_tokens.items() if is_special}
        self.escape_pattern = _compile_alternatives(
            {token for token in control_tokens if token in turn_text or token not in self.source}
        )

    def find_stop_tokens(self) -> dict[str, int]:
        """Return the tokens that end a response in the middle or at the end of a conversation, with their ids."""
        text, spans = self.render_conversation(Conversation(SAMPLE_MESSAGES, [1, 3], {}))
        tokens = sorted({token for _, end in spans for token in self.marker_tokens if text[:end].endswith(token)})
        return {token: self.tokenizer.encode(token).ids[-1] if self.tokenizer else ord(token) for token in tokens}

    def render_conversation(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """Return the text up to the end of the last response, and each response with its end-of-turn marker."""
        messages = [message | {"content": self._escape(message["content"])} for message in conversation.messages]
        text, spans = self._render(messages, conversation.variables), []
        for index in conversation.response_indices:
            start, content_end = self._locate_response(text, messages, index, conversation.variables)
            spans.append((start, self._find_turn_end(text, content_end)))
        start, end = spans[-1]
        if end > content_end and text[:end].endswith(self.marker_tokens):
            return text[:end], spans
        # No token ends the response, as in GLM, where only the next turn's header does.
        return text[:end] + self.eos_token, [*spans[:-1], (start, end + len(self.eos_token))]

    def encode_conversations(self, rendered: list[tuple[str, list[Span]]]) -> Iterator[MaskedTokens]:
        """Encode results of `render_conversation`. A token that overlaps a span is part of the response."""
        texts = [text for text, _ in rendered]
        encodings = self.tokenizer.encode_batch(texts, add_special_tokens=False) if self.tokenizer else []
        for index, (text, spans) in enumerate(rendered):
            if self.tokenizer:
                ids, offsets = np.array(encodings[index].ids, np.int32), np.array(encodings[index].offsets)
                starts, ends = offsets.T
            else:
                ids = np.frombuffer(text.encode(), np.uint8).astype(np.int32)
                ends = np.cumsum(ids & 0xC0 != 0x80)  # counts the bytes that start a character
                starts = ends - 1
            is_response = np.zeros(len(ids), bool)
            for start, end in spans:
                is_response[np.searchsorted(ends, start, side="right") : np.searchsorted(starts, end)] = True
            yield np.where(is_response, ids, ~ids)

    def _locate_response(self, text: str, messages: list[Message], index: int, variables: dict[str, Any]) -> Span:
        """`text` is the rendered `messages`. A response starts after the generation prompt, if `text` has that prompt.

        The later messages are rendered only if they change the earlier text, as where a template drops old reasoning.
        """
        for stop in (index + 1, len(messages)):
            actual = text if stop == len(messages) else self._render(messages[:stop], variables)
            placeholder = {"role": "assistant", "content": PLACEHOLDER}
            sample = self._render([*messages[:index], placeholder, *messages[index + 1 : stop]], variables)
            before, separator, after = sample.partition(PLACEHOLDER)
            start = _count_common_characters(actual, before)
            end = len(actual) - _count_common_characters(actual[start:][::-1], after[::-1])
            if text.startswith(actual[:end]):
                break
        if not separator or start == end:
            raise TemplateError(f"it does not write the content of message {index + 1}")
        with suppress(TemplateError, LookupError):  # some templates reject a conversation with no user message
            prompt = self._render(messages[:index], variables | {"add_generation_prompt": True})
            if index and text.startswith(prompt) and len(prompt) < end:
                start = len(prompt)
        return start, end

    def _find_turn_end(self, text: str, content_end: int) -> int:
        """Return the end of the marker after the content, if any, or of the EOS token if only markers precede it."""
        matches = self.marker_pattern.finditer(text, max(0, content_end - 64))
        first = next((match for match in matches if match.end() > content_end), None)
        if not first or text[content_end : first.start()].strip():
            return content_end
        match: re.Match[str] | None = first
        while match and match[0] != self.eos_token:
            match = self.marker_pattern.match(text, match.end())
        return (match or first).end()

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        return self.template.render(self.variables | {"add_generation_prompt": False} | variables, messages=messages)

    def _escape(self, content: str) -> str:
        """Break up each marker in `content` with `ESCAPE`, which the tokenizer removes after it has matched markers."""
        content = content.replace(PLACEHOLDER, "")
        if not self.tokenizer:
            return content
        return self.escape_pattern.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], content)


def _read_template(encoder: TokenizerEncoder) -> tuple[str, dict[str, Any]]:
    """Return the template's source, and the special tokens that it can refer to."""
    if not encoder.eos_token:
        raise ValueError("it has no EOS token to end a response. Declare eos_token in its tokenizer_config.json")
    if not encoder.chat_template:
        encoder.chat_template = DEFAULT_TEMPLATE
    declared = {key: value for key, value in encoder.files.config.items() if key.endswith("_token") and value}
    tokens = {key: value["content"] if isinstance(value, dict) else value for key, value in declared.items()}
    tokens |= {"bos_token": encoder.bos_token or tokens.get("bos_token"), "eos_token": encoder.eos_token}
    source = encoder.chat_template
    if isinstance(source, list):
        source = next((entry for entry in source if entry["name"] == "default"), source[0])["template"]
    variables = {"tools": None, "documents": None}
    return source, variables | {key: token for key, token in tokens.items() if isinstance(token, str)}


def _copy_tokenizer(original: Tokenizer) -> Tokenizer:
    """The copy matches special tokens in its input, and then removes `ESCAPE`."""
    definition = json.loads(original.to_str()) | {"post_processor": None}  # a post-processor would trim the offsets
    for token in definition["added_tokens"]:
        token["normalized"] &= not token["special"]  # GPT-2's EOS token would be matched after the normalizer
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    steps = [normalizers.Replace(ESCAPE, ""), *([tokenizer.normalizer] if tokenizer.normalizer is not None else [])]
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


def _compile_template(source: str) -> Any:
    """Compile `source` in a sandbox, with the options and functions that transformers gives a chat template."""

    def raise_template_error(message: str) -> NoReturn:
        raise TemplateError(message)

    def format_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    functions: dict[str, Callable[..., Any]] = {
        "raise_exception": raise_template_error,
        "strftime_now": TEMPLATE_DATE.strftime,
    }
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = format_json
    return environment.from_string(GENERATION_TAG.sub(r"\1with\2", source), functions)


def _compile_alternatives(tokens: set[str]) -> re.Pattern[str]:
    """Longer tokens take precedence. Some tokenizers have runs of whitespace as added tokens, which are no markers."""
    return re.compile("|".join(map(re.escape, sorted(filter(str.strip, tokens), key=len, reverse=True))) or "(?!)")


def _count_common_characters(text: str, prefix: str) -> int:
    if text.startswith(prefix):
        return len(prefix)
    return next((index for index, (a, b) in enumerate(zip(text, prefix, strict=False)) if a != b), len(text))
