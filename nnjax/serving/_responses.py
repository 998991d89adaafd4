"""OpenAI's Responses API, without its stored state: another spelling of a chat."""

import secrets
import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from nnjax.serving._answers import Delta
from nnjax.serving._replies import Object, Usage
from nnjax.serving._requests import (
    Body,
    CacheKey,
    Chat,
    Count,
    Share,
    Strict,
    Temperature,
    validated,
)
from nnjax.serving.errors import ApiError
from nnjax.serving.json_response import dumps

_CHAT_FIELDS = (
    "temperature",
    "top_p",
    "stream",
    "parallel_tool_calls",
    "truncation",
    "prompt_cache_key",
)
_RENAMED = {"messages": "input", "response_format": "text", "max_tokens": "max_output_tokens"}
# For each kind of item that holds text: the prefix of its id, and the type of its part.
_TEXTS = {"message": ("msg", "output_text"), "reasoning": ("rs", "reasoning_text")}


class Text(Strict):
    UNSUPPORTED: ClassVar = {"verbosity": ("medium",)}
    format: dict[str, Any] = Field(default={"type": "text"})


class ResponseRequest(Body):
    NO_BEARING = (
        *("metadata", "prompt_cache_options", "prompt_cache_retention", "safety_identifier"),
        *("max_tool_calls", "service_tier", "store", "stream_options", "user"),
    )
    UNSUPPORTED: ClassVar = {
        **dict.fromkeys(("conversation", "moderation", "previous_response_id", "prompt"), ()),
        "background": (False,),
        "context_management": ([],),
        "include": ([], ["reasoning.encrypted_content"]),
        "reasoning": ({}, {"effort": "none"}),
        "top_logprobs": (0,),
    }
    input: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    instructions: str | None = None
    max_output_tokens: Count | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    stream: bool = False
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = Field([])
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_key: CacheKey | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _one_message(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    def as_chat(self) -> Chat:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        chat = {name: getattr(self, name) for name in _CHAT_FIELDS} | {
            "messages": system + _messages(self.input),
            "max_tokens": self.max_output_tokens,
            "tools": [_nested(tool, "function") for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else _nested(choice, "function"),
            "response_format": _nested(self.text.format, "json_schema"),
        }
        return validated(chat, Chat)


def in_own_words(error: ApiError) -> ApiError:
    """An error about the chat that a request stands for, with the request's own names."""
    theirs = (error.param or "").partition("[")[0].partition(".")[0]
    if theirs not in _RENAMED:
        return error
    message = str(error).replace(error.param or "", _RENAMED[theirs], 1)
    return ApiError(error.status, message, _RENAMED[theirs], error.code)


def _nested(flat: Object, kind: str) -> Object:
    """A chat keeps the fields of a tool or a format one level down."""
    if flat.get("type") != kind:
        return {"type": flat.get("type")}
    return {"type": kind, kind: {name: value for name, value in flat.items() if name != "type"}}


def _messages(items: Sequence[Object]) -> list[Object]:
    """The items of one answer, which are its reasoning, text and calls, become one message."""
    messages: list[Object] = []

    def answer() -> Object:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    def is_open() -> bool:
        """Whether an answer's text would join the reasoning or the calls before it."""
        return not answer()["content"]

    for n, item in enumerate(items):
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": content} if is_open():
                answer()["content"] = _parts(content)
            case {"type": "message", "role": role, "content": content}:
                messages.append({"role": role, "content": _parts(content)})
            case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
                call = {"id": id, "function": {"name": name, "arguments": arguments}}
                answer().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _parts(output)})
            case {"type": "reasoning", "content": [{"text": reasoning}]}:
                answer()["reasoning_content"] = reasoning
            case {"type": "reasoning"}:
                pass  # a summary, which no template shows
            case _:
                kinds = "a message, a function call or its output, or reasoning"
                raise ApiError(400, f"input[{n}] must be {kinds}, given in full.", "input")
    return messages


def _parts(content: Any) -> Any:
    def as_text(part: Any) -> Any:
        match part:
            case {"type": "input_text" | "output_text", "text": text}:
                return {"type": "text", "text": text}
        return part

    return list(map(as_text, content)) if isinstance(content, list) else content


class ResponseReply:
    """A response is built by its events, also when they are not sent."""

    def __init__(self, model: str, body: ResponseRequest) -> None:
        self._numbers = count()
        self._output: list[Object] = []
        self._open: Object | None = None  # the item whose text is being written
        echoed = body.model_dump(exclude={"input", "stream", "model"})
        self._response: Object = echoed | {
            "id": _id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def whole(self, choices: Sequence[Sequence[Delta]], usage: Usage) -> Object:
        for delta in choices[0]:
            list(self.events(0, delta))
        list(self.closing(usage))
        return self._response

    def opening(self, choices: int) -> Iterator[str]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def events(self, index: int, delta: Delta) -> Iterator[str]:
        for kind, text in (("reasoning", delta.reasoning), ("message", delta.text)):
            if text:
                yield from self._write(kind, text)
        if not delta.reason:
            return
        if not (self._output or delta.calls):
            yield from self._write("message", "")
        status = "incomplete" if delta.reason == "length" else "completed"
        yield from self._close(status)
        for call in delta.calls:
            item = {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
            yield self._add(item, "fc")
            item["arguments"] = arguments = call.spelled_arguments
            yield self._about("function_call_arguments.delta", delta=arguments)
            yield self._about("function_call_arguments.done", arguments=arguments, name=call.name)
            yield self._done("completed")
        self._response["status"] = status
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}

    def closing(self, usage: Usage) -> Iterator[str]:
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": sum(usage),
        }
        yield self._event(self._response["status"], response=self._response)

    def failure(self, error: ApiError) -> Iterator[str]:
        code = "invalid_prompt" if error.status < 500 else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._event("failed", response=self._response)

    def _write(self, kind: str, text: str) -> Iterator[str]:
        prefix, part_type = _TEXTS[kind]
        if self._open is None or self._open["type"] != kind:
            yield from self._close("completed")
            is_message = kind == "message"
            own: Object = {"role": "assistant"} if is_message else {"summary": []}
            self._open = {"type": kind, "content": []} | own
            yield self._add(self._open, prefix)
            part: Object = {"type": part_type, "text": ""}
            part |= {"annotations": []} if is_message else {}
            self._open["content"].append(part)
            yield self._about("content_part.added", content_index=0, part=part)
        self._open["content"][0]["text"] += text
        yield self._about(f"{part_type}.delta", content_index=0, delta=text, logprobs=[])

    def _close(self, status: str) -> Iterator[str]:
        if self._open is not None:
            (part,) = self._open["content"]
            self._open = None
            yield self._about(
                f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[]
            )
            yield self._about("content_part.done", content_index=0, part=part)
            yield self._done(status)

    def _add(self, item: Object, prefix: str) -> str:
        item |= {"id": _id(prefix), "status": "in_progress"}
        self._output.append(item)
        return self._about("output_item.added", item=item)

    def _done(self, status: str) -> str:
        self._output[-1]["status"] = status
        return self._about("output_item.done", item=self._output[-1])

    def _about(self, kind: str, **fields: Any) -> str:
        """An event about the newest item."""
        place = {"output_index": len(self._output) - 1, "item_id": self._output[-1]["id"]}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields
        return f"event: response.{kind}\ndata: {dumps(event)}\n\n"


def _id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
