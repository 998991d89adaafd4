"""From a request's body to the continuations that it asks for."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nnjax._ids import check_ids
from nnjax.data._chat import PLAIN_STOP, encode_chat, has_template
from nnjax.decoding import Sampling
from nnjax.decoding._generator import check_prompt
from nnjax.decoding._text import encode_prompt
from nnjax.errors import InputError
from nnjax.inference import TextSession
from nnjax.serving._errors import ApiError, too_long
from nnjax.serving._job import Order
from nnjax.serving._requests import Chat, Completion, Generation
from nnjax.serving._settings import CHARACTERS_A_TOKEN

_COMPLETION_TOKENS = 16  # OpenAI's default
_SHORTEST_CHAT_LIMIT = 256


@dataclass(frozen=True)
class Planner:
    """Each method gives `n` orders for each prompt, or raises why it cannot."""

    session: TextSession
    context: int
    most_tokens: int
    most_choices: int

    def completion(self, body: Completion) -> list[Order]:
        if body.best_of not in (None, body.n):
            raise ApiError(400, "best_of is not supported here. Use n, with logprobs.", "best_of")
        if body.echo and body.logprobs is not None:
            raise ApiError(400, "A prompt is not scored here, so echo excludes logprobs.", "echo")

        def encode(prompt: str | list[int]) -> list[int]:
            if isinstance(prompt, str):
                return encode_prompt(self.session.tokenizer, prompt)
            return check_prompt(prompt, self.session.model)

        prompts = [self._fit("prompt", len(each), encode, each) for each in body.prompt]
        limit = body.max_tokens or min(_COMPLETION_TOKENS, self.most_tokens)
        return self._orders(body, prompts, limit, body.stop, body.logprobs or 0)

    def chat(self, body: Chat) -> list[Order]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        turns = [
            {
                "role": "system" if message.role == "developer" else message.role,
                "content": "".join(part.text for part in message.content),
            }
            for message in body.messages
        ]
        tokenizer, size = self.session.tokenizer, sum(len(t["role"] + t["content"]) for t in turns)
        prompt = self._fit("messages", size, lambda turns: encode_chat(tokenizer, turns), turns)
        room = min(max(self.context - len(prompt), _SHORTEST_CHAT_LIMIT), self.most_tokens)
        limit = min(filter(None, (body.max_completion_tokens, body.max_tokens)), default=room)
        stops = body.stop + [PLAIN_STOP] * (not has_template(tokenizer))
        return self._orders(body, [prompt], limit, stops, body.top_logprobs)

    def _fit(
        self, param: str, size: int, encode: Callable[[Any], list[int]], text: Any
    ) -> list[int]:
        limit = f"{self.context:,} tokens"
        if size > CHARACTERS_A_TOKEN * self.context:
            raise too_long(param, f"a length of {size:,}", limit)
        try:
            ids = encode(text)
        except InputError as error:
            raise ApiError(400, str(error), param) from None
        if len(ids) > self.context:
            raise too_long(param, f"{len(ids):,} tokens", limit)
        return ids

    def _orders(
        self,
        body: Generation,
        prompts: list[list[int]],
        limit: int,
        stops: Sequence[str],
        alternatives: int,
    ) -> list[Order]:
        if limit > self.most_tokens:
            message = f"max_tokens may be up to {self.most_tokens:,} here. Ask for fewer."
            raise ApiError(400, message, "max_tokens")
        if len(prompts) * body.n > self.most_choices:
            message = f"A request may have {self.most_choices} choices, over all its prompts."
            raise ApiError(400, message, "n")
        if body.stream_options and not body.stream:
            raise ApiError(400, "stream_options needs stream to be true.", "stream_options")
        bias = {int(token): value for token, value in body.logit_bias.items()}
        try:
            check_ids(list(bias), self.session.model.vocab)
        except InputError as error:
            raise ApiError(400, str(error), "logit_bias") from None
        rules = body.temperature, body.top_k, body.top_p, body.min_p, body.repetition_penalty
        more = Sampling(*rules), stops, body.presence_penalty, body.frequency_penalty, bias
        return [
            Order(prompt, limit, _seed(body.seed, choice), *more, alternatives)
            for prompt in prompts
            for choice in range(body.n)
        ]


def _seed(seed: int | None, choice: int) -> int:
    """The first choice has the seed itself. The step is large, so near seeds share no choice."""
    return secrets.randbits(32) if seed is None else (seed + choice * 0x9E3779B9) % 2**32
