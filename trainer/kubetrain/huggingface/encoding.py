"""Turns a text, a prompt with its completion, or a chat into tokens, and marks those that are to be learned."""

import array
import json
import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jinja2

from kubetrain.huggingface.chats import ChatText, Unplaced, special_tokens_of, template_of

_FORMS = 'Give it "text", or "messages", or "prompt" and "completion".'
_MARKS_ANSWERS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_CHARACTERS_FOR_EACH_TOKEN = 64
"""Of `length`, in one piece of a long text."""
_OTHER_NAMES_OF_THE_ASSISTANT = ("assistant", "ai", "bot", "gpt", "model")

CUT_SHORT = "are longer than params.length, and lose their ends"
HAS_SPECIAL_TOKENS = "have one of the model's special tokens in a message, where it acts as that token and not as text"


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

    @property
    def checksum(self) -> int:
        return zlib.crc32(bytes(self.is_learned), zlib.crc32(array.array("i", self.tokens)))


Piece = Callable[[], tuple[list[Document], list[str]]]
"""Tokenises a row or a part of it. It gives the documents, and what to warn of."""


class Encoder:
    def __init__(self, tokenizer: Any, length: int) -> None:
        self._tokenizer, self._length, self._special = tokenizer, length, special_tokens_of(tokenizer)

    def pieces(self, line: bytes) -> list[Piece]:
        """A book has many, so that one of its documents does not cost tokenising all of it."""
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            said = "it opens an array" if line.strip(b"\xef\xbb\xbf \t\r\n") == b"[" else getattr(error, "msg", error)
            raise BadRow(f"it is no JSON in UTF-8, with one object on each line ({said}).") from None
        if not isinstance(row, dict):
            raise BadRow(f"it is a {type(row).__name__}, and no object. {_FORMS}")
        row = _without_nulls(row)
        if "messages" in row or {"prompt", "completion"} <= row.keys():
            return [partial(self._cut_to_length, row)]
        if "text" not in row:
            raise BadRow(f"its keys are {', '.join(map(repr, row)) or 'none'}. {_FORMS}")
        text, starts, most = self._ended(_text(row, "text")), [0], _CHARACTERS_FOR_EACH_TOKEN * self._length
        while len(text) > (limit := starts[-1] + most) + most // 2:
            starts.append(space if (space := text.rfind(" ", limit - most // 2, limit)) > 0 else limit)
        return [
            partial(self._windows, text, start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)
        ]

    def _cut_to_length(self, row: dict[str, Any]) -> tuple[list[Document], list[str]]:
        whole = self._with_answers(row)
        cut = Document(whole.tokens[: self._length], whole.is_learned[: self._length])
        keys = ["messages"] if "messages" in row else ["prompt", "completion"]
        chats = [row[key] for key in keys if isinstance(row[key], list)]
        has_special = any(self._special.search(each.get("content") or "") for chat in chats for each in chat)
        remarks = [CUT_SHORT] * (len(whole.tokens) > self._length) + [HAS_SPECIAL_TOKENS] * has_special
        return [cut] if any(cut.is_learned[1:]) else [], remarks

    def _windows(self, text: str, start: int, end: int | None) -> tuple[list[Document], list[str]]:
        """The last token of one is the first of the next, so that it is predicted once."""
        tokens = self._encoded(text[start:end], [], adds_special=not start).tokens
        windows = (tokens[first : first + self._length] for first in range(0, len(tokens) - 1, self._length - 1))
        return [Document(each, [True] * len(each)) for each in windows], []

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
            return self._chat(messages, answers, tools or None)
        except Unplaced:
            raise BadRow(
                "the chat template does not show where its answers are. Give one in params.chat_template that marks "
                "them with {% generation %}."
            ) from None
        except (jinja2.TemplateError, TypeError, ValueError, AttributeError) as error:
            raise BadRow(f"the chat template refuses it: {error}") from error

    def _chat(self, messages: list[dict[str, Any]], answers: list[int], tools: Any) -> Document:
        are_all = len(answers) == sum(each["role"] == "assistant" for each in messages)
        if are_all and _MARKS_ANSWERS.search(template := template_of(self._tokenizer, tools)):
            marked = self._tokenizer.apply_chat_template(
                messages, tools, chat_template=template, return_assistant_tokens_mask=True, return_dict=True
            )
            return Document(marked["input_ids"], list(map(bool, marked["assistant_masks"])))
        chat = ChatText(self._tokenizer, messages, tools)
        spans = [chat.span_of(at) for at in answers]
        for at, (start, end) in zip(answers, spans, strict=True):
            for call in messages[at].get("tool_calls", ()):
                if (name := call.get("function", call).get("name", "")) not in chat.text[start:end]:
                    raise BadRow(f"the chat template leaves out its call of {name}. Give one that knows tools.")
        return self._encoded(chat.text, spans, adds_special=False)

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
    """A file that was made from a table has every column in every row."""
    return {key: each for key, each in entries.items() if each is not None}


def _text(row: dict[str, Any], key: str) -> str:
    if not isinstance(text := row[key], str):
        raise BadRow(f'"{key}" must be text, and is {json.dumps(text):.40}.')
    return text


def _messages(row: dict[str, Any], key: str) -> list[dict[str, Any]]:
    if not (isinstance(row[key], list) and all(isinstance(each, dict) for each in row[key])):
        raise BadRow(f'"{key}" must be a list of messages, each with "role" and "content".')
    messages = list(map(_without_nulls, row[key]))
    for number, each in enumerate(messages, start=1):
        if not isinstance(each.get("role"), str) or not (isinstance(each.get("content"), str) or "tool_calls" in each):
            raise BadRow(f'message {number} of "{key}" needs a "role" and a "content", both as text.')
        if each["role"] != "assistant" and each["role"].strip().lower() in _OTHER_NAMES_OF_THE_ASSISTANT:
            raise BadRow(f'message {number} of "{key}" has the role "{each["role"]}". To learn it, write "assistant".')
    return [{"content": ""} | each for each in messages]
