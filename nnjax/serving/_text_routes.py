"""A language model's routes: completions, chats and responses."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from nnjax.decoding import Sampling
from nnjax.decoding.sampling import CHAT_TEMPERATURE, published_sampling
from nnjax.errors import InputError
from nnjax.inference import TextSession
from nnjax.serving._answers import Delta
from nnjax.serving._batcher import Batcher, Ticket
from nnjax.serving._metrics import Metrics
from nnjax.serving._orders import Planner
from nnjax.serving._page import render
from nnjax.serving._replies import ChatReply, CompletionReply, Reply, Usage
from nnjax.serving._requests import Chat, CompletionRequest, Generation, Markdown, parse
from nnjax.serving._responses import ResponseReply, ResponseRequest, in_own_words
from nnjax.serving.errors import ApiError, explain
from nnjax.serving.json_response import Json
from nnjax.serving.settings import DEFAULT_CONTEXT, MOST_CHOICES, MOST_UNSENT_TOKENS, Settings


class TextRoutes:
    def __init__(self, session: TextSession, settings: Settings, metrics: Metrics) -> None:
        context = settings.context or min(session.model.context, DEFAULT_CONTEXT)
        if context > session.model.context:
            raise InputError(f"--context can be at most the model's, {session.model.context:,}.")
        self._tokenizer = session.tokenizer
        self._settings = settings
        self._name = settings.names[0]
        self.worker = Batcher(session, settings.slots, context, settings.queue, metrics)
        most_choices = min(MOST_CHOICES, self.worker.room)
        self._planner = Planner(session, context, settings.max_tokens, most_choices)
        self.facts = {
            "context": context,
            "max_tokens": settings.max_tokens,
            "slots": settings.slots,
            "chats": session.taught_to_chat,
            "chat_sampling": vars(
                published_sampling(session.tokenizer, Sampling(CHAT_TEMPERATURE))
            ),
        }
        self.posts = {
            "/v1/completions": self._complete,
            "/v1/chat/completions": self._chat,
            "/v1/responses": self._respond,
            "/markdown": self._markdown,
        }

    async def _complete(self, request: Request) -> Response:
        body = await parse(request, CompletionRequest, self._settings)
        tickets = await run_in_threadpool(self._planner.completion, body)
        given = [prompt for prompt in body.prompt for _ in range(body.n)]
        prompts = [
            (prompt if isinstance(prompt, str) else ticket.transcript, ticket.job.request.prompt)
            for prompt, ticket in zip(given, tickets, strict=True)
        ]
        reply = CompletionReply(self._name, self._tokenizer, body, prompts)
        return await self._answer(request, body, tickets, reply)

    async def _chat(self, request: Request) -> Response:
        body = await parse(request, Chat, self._settings)
        tickets, forgotten = await run_in_threadpool(self._planner.chat, body)
        reply = ChatReply(self._name, self._tokenizer, body)
        return await self._answer(request, body, tickets, reply, forgotten)

    async def _respond(self, request: Request) -> Response:
        body = await parse(request, ResponseRequest, self._settings)
        try:
            chat = await run_in_threadpool(body.as_chat)
            tickets, forgotten = await run_in_threadpool(self._planner.chat, chat)
        except ApiError as error:
            raise in_own_words(error) from None
        return await self._answer(
            request, chat, tickets, ResponseReply(self._name, body), forgotten
        )

    async def _markdown(self, request: Request) -> Response:
        body = await parse(request, Markdown, self._settings)
        return Json({"html": await run_in_threadpool(render, body.text)})

    async def _answer(
        self,
        request: Request,
        body: Generation,
        tickets: Sequence[Ticket],
        reply: Reply,
        forgotten: int = 0,
    ) -> Response:
        inbox: asyncio.Queue[tuple[int, Delta | Exception, int]] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        delivered = taken = 0  # tokens; each count is written by one thread
        lengths = [0] * len(tickets)

        def deliver(index: int, news: Delta | Exception) -> None:
            nonlocal delivered
            delivered += len(tickets[index].ids) - lengths[index]
            lengths[index] = len(tickets[index].ids)
            loop.call_soon_threadsafe(inbox.put_nowait, (index, news, delivered))

        for n, ticket in enumerate(tickets):
            ticket.deliver = partial(deliver, n)
            ticket.paused = lambda: delivered - taken > MOST_UNSENT_TOKENS
        self.worker.submit(tickets)

        def abandon(_: object) -> None:
            for ticket in tickets:
                ticket.cancelled = True
            inbox.put_nowait((0, ApiError(499, "The client left."), 0))

        # With the body read, the next message is that the exchange is over, however it ended.
        over = asyncio.ensure_future(request.receive())
        over.add_done_callback(abandon)

        async def deltas() -> AsyncIterator[tuple[int, Delta]]:
            nonlocal taken
            unfinished = len(tickets)
            try:
                while unfinished:
                    index, news, taken = await inbox.get()
                    if isinstance(news, Exception):
                        raise explain(news)
                    if news.reason:
                        unfinished -= 1
                    yield index, news
            finally:
                over.cancel()

        def usage() -> Usage:
            return Usage(sum(len(t.job.request.prompt) for t in tickets[:: body.n]), sum(lengths))

        headers = {"X-Forgotten-Messages": str(forgotten)} if forgotten else {}
        if body.stream:
            events = _events(reply, len(tickets), deltas(), usage)
            headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        choices: list[list[Delta]] = [[] for _ in tickets]
        async for index, delta in deltas():
            choices[index].append(delta)
        return await run_in_threadpool(lambda: Json(reply.whole(choices, usage()), headers=headers))


async def _events(
    reply: Reply, choices: int, deltas: AsyncIterator[tuple[int, Delta]], usage: Callable[[], Usage]
) -> AsyncIterator[str]:
    if opening := "".join(reply.opening(choices)):
        yield opening
    try:
        async for index, delta in deltas:
            if events := "".join(reply.events(index, delta)):
                yield events
    except ApiError as error:
        yield "".join(reply.failure(error))
    else:
        yield "".join(reply.closing(usage()))
