"""The bodies of requests. A field is honoured, has no bearing on the answer, or is refused."""

import asyncio
import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from nnjax.serving.errors import ApiError
from nnjax.serving.settings import (
    BODY_SECONDS,
    MOST_ALTERNATIVES,
    MOST_BIASES,
    MOST_BODY_BYTES,
    MOST_CHOICES,
    MOST_MARKDOWN,
    MOST_TEXTS,
    MOST_TOOLS,
    Settings,
)

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Temperature = Annotated[float, Field(ge=0, le=2)]
CacheKey = Annotated[str, Field(max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Ids = Annotated[list[int], Field(fail_fast=True)]


def _listed(value: Any) -> Any:
    """One text, or the ids of one, as a list of them."""
    several = isinstance(value, list) and not (value and isinstance(value[0], int))
    return value if several else [value]


class Strict(BaseModel):
    """A null is a field left out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    NO_BEARING: ClassVar[tuple[str, ...]] = ()
    TAKES_ANY_FIELD: ClassVar[bool] = False
    # Each with the values that ask for nothing, and so are let through.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in given.items():
            if value is None or name in cls.NO_BEARING or value in cls.UNSUPPORTED.get(name, ()):
                continue
            if name in cls.UNSUPPORTED or not (name in known or cls.TAKES_ANY_FIELD):
                problem = "is not supported here" if name in cls.UNSUPPORTED else "is not known"
                message = f"The field {name!r:.80} {problem}. Leave it out."
                raise ApiError(400, message, name[:80], "unsupported_parameter")
            kept[name] = value
        return kept


class Body(Strict):
    NO_BEARING: ClassVar[tuple[str, ...]] = ("user",)
    model: str | None = None


class StreamOptions(Strict):
    NO_BEARING = ("include_obfuscation",)
    include_usage: bool = False


class Schema(Strict):
    NO_BEARING = ("description", "name", "strict")  # a schema is always enforced
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("json_schema goes with the type json_schema, and only with that")
        return self


class StructuredOutputs(Strict):
    """vLLM's field, for what OpenAI's protocol has no words for."""

    definition: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class Generation(Body):
    """A field of `Sampling` that is left out is the model's published one."""

    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Temperature = 1
    top_p: Share = 1
    top_k: Annotated[int, Field(ge=0)] = 0
    min_p: Share = 0
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = 1
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, max_length=MOST_BIASES)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: list[Stop] = Field([], max_length=16)
    prompt_cache_key: CacheKey | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("top_k", mode="before")
    @classmethod
    def _all_tokens(cls, value: Any) -> Any:
        return 0 if value == -1 else value

    @property
    def constraint(self) -> dict[str, Any]:
        """In the words of a session's options."""
        asked, more = self.response_format, self.structured_outputs
        if asked and asked.type != "text":
            if more:
                message = "Give response_format or structured_outputs, and not both."
                raise ApiError(400, message, "structured_outputs")
            return {
                "schema": asked.json_schema.definition if asked.json_schema else {"type": "object"}
            }
        more = more or StructuredOutputs.model_construct()
        given = {
            "schema": more.definition,
            "regex": more.regex,
            "choices": more.choice,
            "grammar": more.grammar,
        }
        return {name: value for name, value in given.items() if value is not None}


class CompletionRequest(Generation):
    UNSUPPORTED: ClassVar = {"suffix": ("",)}
    prompt: list[str | Ids] = Field([""], min_length=1, max_length=MOST_CHOICES)
    best_of: Count | None = None
    echo: bool = False
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, value: Any) -> Any:
        return _listed(value)


class ContentPart(Strict):
    NO_BEARING = ("prompt_cache_breakpoint",)
    type: Literal["text"]
    text: str


class FunctionCall(Strict):
    NO_BEARING = ("parsed_arguments",)
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Strict):
    NO_BEARING = ("index",)
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Strict):
    NO_BEARING = ("parsed",)
    UNSUPPORTED: ClassVar = dict.fromkeys(
        ("annotations", "audio", "function_call", "refusal"), ([], "")
    )
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[ContentPart] = Field(fail_fast=True)
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = Field(None, max_length=MOST_TOOLS)
    tool_call_id: str | None = None

    def as_turn(self) -> dict[str, Any]:
        """As `check_messages` takes it."""
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}

    @model_validator(mode="before")
    @classmethod
    def _silent_answer(cls, given: Any) -> Any:
        is_answer = isinstance(given, dict) and given.get("role") == "assistant"
        return given | {"content": ""} if is_answer and given.get("content") is None else given

    @field_validator("content", mode="before")
    @classmethod
    def _one_part(cls, value: Any) -> Any:
        for part in value if isinstance(value, list) else ():
            if isinstance(part, dict) and part.get("type", "text") != "text":
                raise ValueError(f"the model reads only text, and a part is {part['type']!r:.40}")
        return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Function(Strict):
    model_config = ConfigDict(extra="ignore")
    TAKES_ANY_FIELD = True  # tools come from many hands, and the rest of one is for other servers
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str = ""
    parameters: dict[str, Any] = Field({})
    strict: bool = False


class Tool(Strict):
    type: Literal["function"]
    function: Function


class Chat(Generation):
    NO_BEARING = (
        *("metadata", "prediction", "safety_identifier", "service_tier"),
        *("prompt_cache_options", "prompt_cache_retention", "store", "user"),
    )
    UNSUPPORTED: ClassVar = {
        **dict.fromkeys(("audio", "moderation", "web_search_options"), ()),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
    }
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    truncation: Literal["auto", "disabled"] = "disabled"


class Markdown(Body):
    text: Annotated[str, Field(max_length=MOST_MARKDOWN)]


class Embedding(Body):
    input: list[Annotated[str, Field(min_length=1)] | Annotated[Ids, Field(min_length=1)]] = Field(
        min_length=1, max_length=MOST_TEXTS
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    truncate: bool = False

    @field_validator("input", mode="before")
    @classmethod
    def _one_text(cls, value: Any) -> Any:
        return _listed(value)


class Prediction(Body):
    input: list[Annotated[list[float], Field(fail_fast=True)] | float] = Field(fail_fast=True)


Kind = TypeVar("Kind", bound=Body)


async def parse(request: Request, kind: type[Kind], settings: Settings) -> Kind:
    """The request's body, which names this server's model or none."""
    body = await run_in_threadpool(_validate, await _receive(request), kind)
    check_model(body.model or settings.names[0], settings)
    return body


def check_model(name: str, settings: Settings) -> None:
    if name not in settings.names:
        message = f"The model {name!r:.80} is not served here. Use {settings.names[0]!r}."
        raise ApiError(404, message, "model", "model_not_found")


async def _receive(request: Request) -> bytearray:
    refusal = ApiError(413, f"The body is over {MOST_BODY_BYTES:,} bytes. Send less at a time.")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise refusal
    content = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                content += chunk
                if len(content) > MOST_BODY_BYTES:
                    raise refusal
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    return content


def _validate(content: bytearray, kind: type[Kind]) -> Kind:
    try:
        given = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not JSON ({error}).") from None
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return validated(given, kind)


def validated(given: dict[str, Any], kind: type[Kind]) -> Kind:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    name, *inner = first["loc"] or ["body"]
    steps = inner if name in ("messages", "stream_options", "tools", "response_format") else ()
    param = str(name) + "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps)
    reason = first["msg"].removeprefix("Value error, ")
    raise ApiError(400, f"{param} cannot be used: {reason[:1].lower()}{reason[1:]}.", param)
