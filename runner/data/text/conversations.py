"""Converts a record of a chat file to the messages that a chat template takes."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from runner.errors import UserError

Message = dict[str, Any]  # "role", "content", and any other keys that a template reads, such as "tool_calls"

# The keys that identify each record format: the prompt's, and the response's if it has its own.
RECORD_FORMATS = (
    ("messages",),
    ("conversations",),
    *((prompt, response) for prompt in ("instruction", "prompt") for response in ("output", "completion", "response")),
)
NESTED_KEYS = ("messages", "conversations", "history", "tools", "chat_template_kwargs")  # can be JSON in a string
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **{"human": "user", "gpt": "assistant", "model": "assistant"},
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # empty, or ending with the last of `response_indices`
    response_indices: list[int]  # of the messages that are in the loss
    variables: dict[str, Any]  # for the template, such as "tools"


def find_record_format(keys: list[str]) -> tuple[str, ...] | None:
    names = {key.strip().casefold() for key in keys}
    return next((record_format for record_format in RECORD_FORMATS if names.issuperset(record_format)), None)


def parse_conversation(record: Any, location: str) -> Conversation:
    """`location` names the record in error messages."""
    if not isinstance(record, dict):
        raise UserError(f'{location} is not a record such as {{"messages": […]}}.')
    fields = dict(_normalise_field(key, value) for key, value in record.items())
    if not (record_format := find_record_format(list(fields))):
        advice = " For plain text, use dataset=text." if "text" in fields else ""
        raise UserError(
            f"{location} has the keys {', '.join(list(record)[:20]) or 'none'}. A chat record needs messages,"
            f" or prompt and completion, or instruction and output.{advice}"
        )
    prompt, *responses = (fields[key] for key in record_format)
    if isinstance(prompt, list):
        history = list(prompt)
    elif responses:
        context = _extract_text(fields.get("input"), location) or _extract_text(fields.get("context"), location)
        content = "\n\n".join(filter(str.strip, [_extract_text(prompt, location), context]))
        history = [*_parse_history(fields.get("history"), location), {"role": "user", "content": content}]
    else:
        raise UserError(f"{location}: {record_format[0]} must be a JSON list, and is {type(prompt).__name__}.")
    history = [_parse_message(message, location) for message in history]
    if (system := _extract_text(fields.get("system"), location)) and "system" not in {m["role"] for m in history}:
        history.insert(0, {"role": "system", "content": system})

    messages = list(history)
    for response in responses:
        response_messages = response if isinstance(response, list) else [{"role": "assistant", "content": response}]
        messages += [_parse_message(message, location) for message in response_messages]
    first_index = len(history) if responses else 0  # an assistant message within a prompt is not a response
    indices = [index for index in range(first_index, len(messages)) if _is_trainable(messages[index])]
    variables = fields.get("chat_template_kwargs") or {}
    if not isinstance(variables, dict) or not isinstance(fields.get("tools") or [], list):
        raise UserError(f"{location}: tools must be a list, and chat_template_kwargs a mapping.")
    variables = variables | ({"tools": fields["tools"]} if fields.get("tools") else {})
    return Conversation(messages[: max(indices, default=-1) + 1], indices, variables)


def _normalise_field(key: str, value: Any) -> tuple[str, Any]:
    key = key.strip().casefold()
    if key in NESTED_KEYS and isinstance(value, str):
        with suppress(ValueError):  # the caller reports the string, with its location
            value = json.loads(value)
    return key, None if _is_missing(value) else value


def _is_missing(value: Any) -> bool:
    """pandas represents an empty cell as NaN, which `json.dump` writes."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_trainable(message: Message) -> bool:
    """As in OpenAI's format, a `weight` of 0 keeps an assistant message out of the loss."""
    has_content = bool(message["content"].strip() or message.get("tool_calls"))
    return message["role"] == "assistant" and has_content and message.get("weight") != 0


def _parse_history(pairs: Any, location: str) -> list[Message]:
    """An Alpaca record can have earlier turns as [prompt, response] pairs."""
    if pairs and not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise UserError(f"{location}: history must be a list of [prompt, response] pairs.")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs or [] for role, text in zip(roles, pair, strict=True)]


def _parse_message(message: Any, location: str) -> Message:
    """ShareGPT has "from" and "value" for "role" and "content". Parquet has null for the keys that a message lacks."""
    if not isinstance(message, dict) or not message.keys() & {"content", "value", "tool_calls"}:
        raise UserError(f'{location} has a message that is not of the form {{"role": "user", "content": "…"}}.')
    fields = {key: value for key, value in message.items() if not _is_missing(value)}
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None))
    if str(role).casefold() not in ROLES:
        raise UserError(f"{location} has a message with the role {role!r}; expected system, user, assistant or tool.")
    return fields | {"role": ROLES[role.casefold()], "content": _extract_text(content, location)}


def _extract_text(content: Any, location: str) -> str:
    """Return a string, a number or a list of text parts as text, and null as ""."""
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        return "".join(_extract_text(part.get("text"), location) for part in content)
    if isinstance(content, bool) or not isinstance(content, str | int | float | None):
        raise UserError(f"{location} has {type(content).__name__} content, where only text is supported.")
    return "" if content is None else str(content)
