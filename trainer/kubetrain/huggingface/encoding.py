"""Turns a text, a prompt with its completion, or a chat into tokens, and marks those that are to be learned."""

import json
import os
import re
from typing import Any, NamedTuple

import jinja2

_FORMS = 'Give it "text", or "messages", or "prompt" and "completion".'
_MARKS_ANSWERS = re.compile(r"\{%-?\s*generation\s*-?%\}")


class BadRow(Exception):
    pass


class Document(NamedTuple):
    """What attends to itself, and to nothing else."""

    tokens: list[int]
    is_learned: list[bool]

    @property
    def prompt(self) -> list[int]:
        """What comes before its first answer. For a text, its first half."""
        return self.tokens[: self.is_learned.index(True) or (len(self.tokens) + 1) // 2]


class Encoder:
    def __init__(self, tokenizer: Any, length: int) -> None:
        self._tokenizer, self._length = tokenizer, length

    def documents(self, line: bytes) -> tuple[list[Document], bool]:
        """And whether the row was cut short. A text that is too long goes on in the next document."""
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise BadRow(
                f"it is no JSON in UTF-8, with one object on each line ({getattr(error, 'msg', error)})."
            ) from None
        if not isinstance(row, dict):
            raise BadRow(f"it is a {type(row).__name__}, and no object. {_FORMS}")
        row = _without_nulls(row)
        if "messages" in row or {"prompt", "completion"} <= row.keys():
            whole = self._with_answers(row)
            cut = Document(whole.tokens[: self._length], whole.is_learned[: self._length])
            return [cut] if any(cut.is_learned[1:]) else [], len(whole.tokens) > self._length
        if "text" not in row:
            raise BadRow(f"its keys are {', '.join(map(repr, row)) or 'none'}. {_FORMS}")
        tokens = self._encoded(self._ended(_text(row, "text")), [], adds_special=True).tokens
        # The last token of one is the first of the next, so that each is predicted once.
        windows = (tokens[start : start + self._length] for start in range(0, len(tokens) - 1, self._length - 1))
        return [Document(each, [True] * len(each)) for each in windows], False

    def _with_answers(self, row: dict[str, Any]) -> Document:
        if "messages" not in row and isinstance(row["prompt"], str):
            text = row["prompt"] + self._ended(_text(row, "completion"))
            return self._encoded(text, [(len(row["prompt"]), len(text))], adds_special=True)
        earlier = [] if "messages" in row else _messages(row, "prompt")
        messages = earlier + _messages(row, "messages" if "messages" in row else "completion")
        answers = [at for at, each in enumerate(messages) if each["role"] == "assistant" and at >= len(earlier)]
        if not answers:
            raise BadRow('it has no message with the role "assistant" to learn from.')
        if not self._tokenizer.chat_template:
            raise BadRow("it is a chat, and the model has no chat template. Give one in params.chat_template.")
        try:
            tools = json.loads(tools) if isinstance(tools := row.get("tools"), str) else tools
            return self._chat(messages, answers, {"tools": tools or None})
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template refuses it: {error}") from error

    def _chat(self, messages: list[dict[str, Any]], answers: list[int], options: dict[str, Any]) -> Document:
        def rendered(count: int, *, asks: bool = False) -> str:
            apply = self._tokenizer.apply_chat_template
            return apply(messages[:count], tokenize=False, add_generation_prompt=asks, **options) if count else ""

        are_all = len(answers) == sum(each["role"] == "assistant" for each in messages)
        if are_all and _MARKS_ANSWERS.search(self._tokenizer.get_chat_template(**options)):
            marked = self._tokenizer.apply_chat_template(
                messages, return_assistant_tokens_mask=True, return_dict=True, **options
            )
            return Document(marked["input_ids"], list(map(bool, marked["assistant_masks"])))
        text, spans = rendered(len(messages)), []
        for at in answers:
            content, upto = str(messages[at].get("content", "")).strip(), rendered(at + 1)
            start = len(os.path.commonprefix([rendered(at, asks=True), text]))  # noqa: RUF071
            if text.startswith(upto):
                end = len(upto)
            else:  # The template writes the last answer otherwise than earlier ones, as those that drop reasoning do.
                closing = upto.rpartition(content[-20:])[2] if content else ""
                end = text.find(closing, start) + len(closing) if closing and closing in text[start:] else -1
            if end < start or not text.startswith(rendered(at)):
                raise BadRow("the chat template does not show where its answers are. Mark them with {% generation %}.")
            spans.append((start, end))
        return self._encoded(text, spans, adds_special=False)

    def _ended(self, text: str) -> str:
        end = self._tokenizer.eos_token or ""
        return text if text.endswith(end) else text + end

    def _encoded(self, text: str, spans: list[tuple[int, int]], *, adds_special: bool) -> Document:
        """A token is learned if any of its characters is in a span."""
        if not text.isascii() and any("\ud800" <= each <= "\udfff" for each in text):
            raise BadRow("its text has half of a surrogate pair, which is no character.")
        found = self._tokenizer(
            text, add_special_tokens=adds_special, return_offsets_mapping=bool(spans), verbose=False
        )
        offsets = found["offset_mapping"] if spans else ()
        learned = [any(start < last and first < end for start, end in spans) for first, last in offsets]
        return Document(found["input_ids"], learned)


def _without_nulls(entries: dict[str, Any]) -> dict[str, Any]:
    """A table has every column in every row."""
    return {key: each for key, each in entries.items() if each is not None}


def _text(row: dict[str, Any], key: str) -> str:
    if not isinstance(text := row[key], str):
        raise BadRow(f'"{key}" is a {type(text).__name__}, and must be text.')
    return text


def _messages(row: dict[str, Any], key: str) -> list[dict[str, Any]]:
    if not (isinstance(row[key], list) and all(isinstance(each, dict) for each in row[key])):
        raise BadRow(f'"{key}" must be a list of messages, each with "role" and "content".')
    messages = list(map(_without_nulls, row[key]))
    for number, each in enumerate(messages, start=1):
        if not isinstance(each.get("role"), str) or not (isinstance(each.get("content"), str) or "tool_calls" in each):
            raise BadRow(f'message {number} of "{key}" needs a "role" and a "content", both as text.')
    return messages
