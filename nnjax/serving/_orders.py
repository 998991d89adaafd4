"""From a request's body to the continuations that it asks for."""

import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from nnjax._arrays import check_ids
from nnjax.data.chat import THINK, encode_chat, fit_chat, reply_ends
from nnjax.data.messages import Message, check_messages
from nnjax.decoding import Sampling
from nnjax.decoding.constraints import Grammar
from nnjax.decoding.generator import check_prompt, window_stride
from nnjax.decoding.job import Job, Request
from nnjax.decoding.sampling import published_sampling
from nnjax.decoding.text import TextStream, encode_prompt
from nnjax.errors import InputError, NnjaxError
from nnjax.inference import TextSession
from nnjax.serving._answers import AnswerReader
from nnjax.serving._batcher import Ticket
from nnjax.serving._requests import Chat, CompletionRequest, Generation
from nnjax.serving._tools import Toolbox, call_format, calls_in, spell_calls, without_tool_turns
from nnjax.serving.errors import ApiError, too_long
from nnjax.serving.settings import CHARACTERS_A_TOKEN, MOST_UNSTREAMED_SCORES

_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass(frozen=True)
class _Prompt:
    """What a prompt's choices share, and how each gets its own text and reader."""

    request: Request
    transcript: str
    text: Callable[[], TextStream]
    reader: Callable[[], AnswerReader] = AnswerReader


class Planner:
    """Each method gives `n` tickets for each prompt, or raises why it cannot."""

    def __init__(
        self, session: TextSession, context: int, most_tokens: int, most_choices: int
    ) -> None:
        self._model, self._tokenizer = session.model, session.tokenizer
        self._vocabulary = session._vocabulary
        self._calls = call_format(session.tokenizer)
        self._context = context
        self._most_tokens = most_tokens
        self._most_choices = most_choices
        self._sampling = published_sampling(self._tokenizer, Sampling())
        with suppress(NnjaxError):  # it takes a second, which no request should wait for
            Grammar(self._vocabulary, "start: /.*/", "").guide(())

    def completion(self, body: CompletionRequest) -> list[Ticket]:
        if body.best_of not in (None, body.n):
            raise ApiError(400, "best_of is not supported here. Use n, with logprobs.", "best_of")
        usual = min(_COMPLETION_TOKENS, self._most_tokens)
        limit = self._limit(usual if body.max_tokens is None else body.max_tokens)
        tokenizer = self._tokenizer
        grammar = self._grammar(body)
        prompts = []
        for given in body.prompt:
            self._check_length("prompt", len(given))
            with _blaming("prompt"):
                if isinstance(given, str):
                    ids = encode_prompt(tokenizer, given)
                else:
                    ids = check_prompt(given, self._model)
            if len(ids) > self._context:
                raise too_long("prompt", f"{len(ids):,} tokens", f"{self._context:,} tokens")
            request = Request(
                ids,
                limit,
                end_ids=getattr(tokenizer, "end_ids", ()),
                grammar=grammar,
                alternatives=body.logprobs,
                scores_prompt=body.echo and body.logprobs is not None,
            )
            text = partial(TextStream, tokenizer, ids, body.stop)
            prompts.append(_Prompt(request, tokenizer.decode(ids), text))
        return self._choices(body, prompts)

    def chat(self, body: Chat) -> tuple[list[Ticket], int]:
        """Also how many of the oldest messages were left out."""
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        asked = (x for x in (body.max_completion_tokens, body.max_tokens) if x is not None)
        limit = self._limit(min(asked, default=self._most_tokens))
        tools = self._toolbox(body)
        variables = dict(body.chat_template_kwargs)
        with _blaming("messages"):
            turns = check_messages([message.as_turn() for message in body.messages])
            if tools and self._calls.taught:
                variables["tools"] = [{"type": "function", "function": f} for f in tools.functions]
            shown = turns if self._calls.taught else without_tool_turns(turns)
            if tools and not self._calls.taught:
                shown[-1] = shown[-1] | {"content": shown[-1]["content"] + tools.instruction()}
            ids, forgotten = self._encode_chat(shown, variables, limit, body.truncation)
            transcript = _transcript(turns, [variables, tools and tools.functions])

        grammar = self._grammar(body, tools)
        is_free = not (body.constraint or (tools and tools.required))
        thinking = self._tokenizer.decode(ids[-8:]).rstrip().endswith(THINK)
        request = Request(
            ids,
            min(limit, self._context - len(ids)),
            end_ids=reply_ends(self._tokenizer),
            grammar=grammar,
            alternatives=body.top_logprobs if body.logprobs else None,
        )
        markup = self._calls.markup if tools else ""
        text = partial(TextStream.reply, self._tokenizer, body.stop, markup)
        reader = partial(
            AnswerReader, is_reply=True, reasons=is_free, thinking=thinking, tools=tools
        )
        return self._choices(body, [_Prompt(request, transcript, text, reader)]), forgotten

    def _encode_chat(
        self, turns: list[Message], variables: Any, limit: int, truncation: str
    ) -> tuple[list[int], int]:
        size = len(json.dumps([turns, variables], ensure_ascii=False))
        self._check_length("messages", size // 8 if truncation == "auto" else size)
        if truncation == "auto":
            ids, forgotten = fit_chat(self._tokenizer, turns, self._context, limit, variables)
        else:
            ids = encode_chat(self._tokenizer, turns, variables)
            forgotten = 0
        if len(ids) >= self._context:
            raise too_long(
                "messages", f"{len(ids):,} tokens", f"{self._context:,} tokens with the answer"
            )
        return ids, forgotten

    def _toolbox(self, body: Chat) -> Toolbox | None:
        """Tools that are only on offer mean nothing to a model that was not taught to call them."""
        functions = [tool.function.model_dump(exclude_unset=True) for tool in body.tools]
        choice = body.tool_choice
        if not isinstance(choice, str):
            functions = [each for each in functions if each["name"] == choice.function.name]
        required = choice not in ("auto", "none")
        if required and not functions:
            raise ApiError(
                400, "tool_choice asks for a call that tools does not offer.", "tool_choice"
            )
        if required or (functions and choice == "auto" and self._calls.taught):
            return Toolbox(self._calls, functions, required, body.parallel_tool_calls)
        return None

    def _grammar(self, body: Generation, tools: Toolbox | None = None) -> Grammar | None:
        constraint = body.constraint
        param = "structured_outputs" if body.structured_outputs else "response_format"
        with _blaming(param):
            grammar = self._vocabulary.grammar(**constraint)
            if tools and constraint.keys() - {"schema"}:
                raise InputError("Beside tools, only a JSON schema can constrain the answer.")
        if tools:
            with _blaming("tools"):
                grammar = tools.grammar(self._vocabulary, constraint.get("schema"))
        return grammar

    def _limit(self, tokens: int) -> int:
        if tokens > self._most_tokens:
            message = f"max_tokens may be up to {self._most_tokens:,} here. Ask for fewer."
            raise ApiError(400, message, "max_tokens")
        return tokens

    def _check_length(self, param: str, size: int) -> None:
        if size > CHARACTERS_A_TOKEN * self._context:
            raise too_long(param, f"a length of {size:,}", f"{self._context:,} tokens")

    def _choices(self, body: Generation, prompts: list[_Prompt]) -> list[Ticket]:
        """Each prompt `n` times, with what all of the request's choices have in common."""
        if len(prompts) * body.n > self._most_choices:
            message = f"A request may have {self._most_choices} choices, over all its prompts."
            raise ApiError(400, message, "n")
        scores = body.n * sum(_most_scores(prompt.request) for prompt in prompts)
        if scores > MOST_UNSTREAMED_SCORES and not body.stream:
            message = (
                f"The answer could have {scores:,} alternatives, and one that is not streamed may "
                f"have {MOST_UNSTREAMED_SCORES:,}. Stream it, or lower max_tokens."
            )
            raise ApiError(400, message, "max_tokens")
        if body.stream_options and not body.stream:
            raise ApiError(400, "stream_options needs stream to be true.", "stream_options")
        bias = {int(token): value for token, value in body.logit_bias.items()}
        with _blaming("logit_bias"):
            check_ids(list(bias), self._model.vocab)
        given = {
            name: getattr(body, name)
            for name in asdict(self._sampling).keys() & body.model_fields_set
        }
        common: dict[str, Any] = {
            "sampling": replace(self._sampling, **given),
            "stride": window_stride(self._context),
            "presence_penalty": body.presence_penalty,
            "frequency_penalty": body.frequency_penalty,
            "bias": bias,
        }
        owner = body.prompt_cache_key or secrets.token_hex(16)

        def ticket(prompt: _Prompt, choice: int) -> Ticket:
            request = replace(prompt.request, seed=_seed(body.seed, choice), **common)
            with _blaming("stop"):
                text = request.grammar.text(body.stop) if request.grammar else prompt.text()
            return Ticket(Job(request, text), prompt.reader(), prompt.transcript, owner)

        return [ticket(prompt, choice) for prompt in prompts for choice in range(body.n)]


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except NnjaxError as error:
        raise ApiError(400, str(error), param) from None
    except RecursionError:
        raise ApiError(400, f"{param} is nested too deeply.", param) from None


def _transcript(turns: list[Message], variables: Any) -> str:
    """All that the client wrote into the prompt, so that the next turn's starts with this one's."""
    said = [json.dumps(variables)]
    for turn in turns:
        others = {k: v for k, v in turn.items() if k not in ("role", "content")}
        said += (
            turn["role"],
            turn["content"].strip() + spell_calls(calls_in(turn)),
            json.dumps(others),
        )
    return "\0".join([*said, "assistant", ""])


def _most_scores(request: Request) -> int:
    tokens = request.max_tokens + (len(request.prompt) if request.scores_prompt else 0)
    return tokens * (request.alternatives or 0)


def _seed(seed: int | None, choice: int) -> int:
    """The first choice has the seed itself. The step is large, so near seeds share no choice."""
    return secrets.randbits(32) if seed is None else (seed + choice * 0x9E3779B9) % 2**32
