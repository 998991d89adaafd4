"""`/v1/embeddings` for an encoder, and `/predict` for a dense network."""

import asyncio
import base64
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any

import numpy as np
from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool

from nnjax._extras import require
from nnjax.data import Tokenizer
from nnjax.errors import InputError, NnjaxError, NonFiniteError
from nnjax.inference import DenseSession, EmbeddingSession
from nnjax.inference.dense import MOST_ROWS, shortest
from nnjax.inference.embedding import FEWEST_TOGETHER
from nnjax.serving._metrics import Metrics
from nnjax.serving._requests import Embedding, Prediction, parse
from nnjax.serving.errors import ApiError, busy, too_long
from nnjax.serving.json_response import Json
from nnjax.serving.settings import CHARACTERS_A_TOKEN, Settings

# Texts go in groups of this size or alone, so that few programs are needed.
_GROUP = FEWEST_TOGETHER
_MOST_OUTPUTS = 2**22


class DeviceThread:
    """One thread for the device, with a bounded number of requests that take turns on it."""

    def __init__(self, queue: int, metrics: Metrics) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._room = 1 + queue
        self._present = 0
        self._metrics = metrics
        metrics.waiting.set_function(lambda: max(self._present - 1, 0))
        metrics.running.set_function(lambda: min(self._present, 1))

    def __enter__(self) -> None:
        if self._present == self._room:
            raise busy()
        self._present += 1

    def __exit__(self, *_: object) -> None:
        self._present -= 1

    async def run(self, request: Request, work: Callable[[Any], np.ndarray], given: Any) -> Any:
        if await request.is_disconnected():
            raise ApiError(499, "The client left.")
        asked = time.perf_counter()

        def turn() -> np.ndarray:
            self._metrics.queued.observe(time.perf_counter() - asked)
            return work(given)

        return await asyncio.wrap_future(self._thread.submit(turn))

    def is_alive(self) -> bool:
        return True  # an executor's thread outlives any task

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


class EmbeddingRoutes:
    def __init__(self, session: EmbeddingSession, settings: Settings, metrics: Metrics) -> None:
        self._session = session
        self._settings = settings
        self._metrics = metrics
        for length in {session._padded(n) for n in range(1, session.max_tokens + 1)}:
            for count in (1, _GROUP):
                session._embed([[0] * length] * count)
        self.worker = DeviceThread(settings.queue, metrics)
        self.posts = {"/v1/embeddings": self._embed}
        self.facts = {"context": session.max_tokens, "dimensions": session.model.width}

    async def _embed(self, request: Request) -> Response:
        body = await parse(request, Embedding, self._settings)
        session = self._session
        width = session.model.width
        if body.dimensions not in (None, width):
            raise ApiError(400, f"This model's vectors have {width} dimensions.", "dimensions")
        with self.worker:
            rows = await run_in_threadpool(lambda: [self._encode(t, body) for t in body.input])
            vectors = np.empty((len(rows), width), "<f4")
            for group in self._groups(rows):
                vectors[group] = await self.worker.run(
                    request, session._embed, [rows[n] for n in group]
                )
        if not np.isfinite(vectors).all():
            raise NonFiniteError("The model's vectors are not finite for this input.")
        tokens = sum(map(len, rows))
        self._metrics.tokens.labels("prompt").inc(tokens)

        def reply() -> Response:
            packed = body.encoding_format == "base64"
            spelled = (base64.b64encode(v).decode() if packed else v.tolist() for v in vectors)
            data = [
                {"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(spelled)
            ]
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            name = self._settings.names[0]
            return Json({"object": "list", "data": data, "model": name, "usage": usage})

        return await run_in_threadpool(reply)

    def _encode(self, given: str | list[int], body: Embedding) -> list[int]:
        most = self._session.max_tokens
        text = given if isinstance(given, str) else _text_of(given, self._session.tokenizer)
        start = text[: CHARACTERS_A_TOKEN * most]
        # Unless it may be cut, one token more shows whether it is too long.
        ids = self._session._encode(start, most if body.truncate else most + 1)
        if len(ids) > most or (start != text and not body.truncate):
            raise too_long("input", "too long a text", f"{most:,} tokens, unless truncate is true")
        return ids

    def _groups(self, rows: list[list[int]]) -> list[list[int]]:
        def length(n: int) -> int:
            return self._session._padded(len(rows[n]))

        groups = []
        for _, alike in groupby(sorted(range(len(rows)), key=length), length):
            members = list(alike)
            while members:
                count = _GROUP if len(members) > _GROUP // 2 else 1  # five are padded to eight
                groups.append(members[:count])
                del members[:count]
        return groups


def _text_of(ids: list[int], tokenizer: Tokenizer) -> str:
    """In OpenAI's protocol ids are of its own vocabulary, whichever model is named."""
    own = tokenizer.encode("")  # the tokens that this model has around a text
    try:
        if len(own) == 2 and [ids[0], ids[-1]] == own:
            return tokenizer.decode(ids[1:-1])
        return str(_openais_vocabulary().decode(ids))
    except (InputError, KeyError, OverflowError):
        raise ApiError(400, "input has an id that is no token. Send texts.", "input") from None


def _openais_vocabulary() -> Any:
    try:
        return require("tiktoken", "serve", "Embedding token ids").get_encoding("cl100k_base")
    except (NnjaxError, OSError, ValueError):
        message = (
            "Token ids are OpenAI's, and tiktoken could not get their vocabulary. Send texts; in "
            "LangChain, with check_embedding_ctx_length=False."
        )
        raise ApiError(400, message, "input") from None


class DenseRoutes:
    def __init__(self, session: DenseSession, settings: Settings, metrics: Metrics) -> None:
        self._session, self._settings = session, settings
        inputs, *_, outputs = session.model.sizes
        self._most_rows = min(MOST_ROWS, max(_MOST_OUTPUTS // outputs, 1))
        for n in range((self._most_rows - 1).bit_length() + 1):
            session.predict(np.zeros((1 << n, inputs)))
        self.worker = DeviceThread(settings.queue, metrics)
        self.posts = {"/predict": self._predict}
        self.facts = {"inputs": inputs, "outputs": outputs, "max_rows": self._most_rows}

    async def _predict(self, request: Request) -> Response:
        rows = (await parse(request, Prediction, self._settings)).input
        if len(rows) > self._most_rows and isinstance(rows[0], list):
            raise ApiError(400, f"Send up to {self._most_rows:,} rows at a time.", "input")
        try:
            with self.worker:
                outputs = await self.worker.run(request, self._session.predict, rows)
            return await run_in_threadpool(lambda: Json({"output": shortest(outputs)}))
        except (InputError, NonFiniteError) as error:
            raise ApiError(400, str(error), "input") from None
