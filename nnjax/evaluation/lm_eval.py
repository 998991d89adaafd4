"""A model for EleutherAI's lm-evaluation-harness. Importing this registers it as `nnjax`.

python -m nnjax.evaluation.lm_eval --model nnjax --model_args pretrained=runs/mine --tasks ...
"""

import json
import zlib
from collections import defaultdict
from typing import Any

from nnjax._cores import choose_threads
from nnjax._extras import missing
from nnjax.data.chat import PLACEHOLDER, ChatWriter, hidden_in_replies
from nnjax.data.examples import document_ids
from nnjax.decoding.text import encode_prompt
from nnjax.errors import InputError
from nnjax.formats.tokenizer_json import to_json
from nnjax.inference import TextSession

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise missing("lm-eval", "eval", "The harness", error) from None

_ANSWER_TOKENS = 256  # the harness's default
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@register_model("nnjax")
class NnjaxLM(TemplateLM):
    """Cuts, windows and tokenizes as the harness's transformers backend does.

    Args:
        pretrained: any source of a `TextSession`, or a session.
        batch_size: answers to write side by side. Likelihoods are batched by their length.
        max_length: the most tokens to read at once, by default the model's context.
        backend, weights: as in `TextSession`. The harness's `device` is not used.
    """

    def __init__(
        self,
        pretrained: Any,
        batch_size: int | str = 16,
        max_length: int | None = None,
        backend: str = "auto",
        weights: str = "auto",
        seed: int = 0,
        device: str | None = None,
        max_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, TextSession):
            pretrained = TextSession(pretrained, backend, weights, tiles=choose_threads())
        self.session = pretrained
        self._tokenizer = pretrained.tokenizer
        self._seed = seed
        self.max_length = min(max_length or pretrained.model.context, pretrained.model.context)
        self.batch_size = int(batch_size) if str(batch_size).isdigit() else 16

    @property
    def eot_token_id(self) -> int:
        return int(next(iter(getattr(self._tokenizer, "end_ids", ())), self.prefix_token_id))

    @property
    def prefix_token_id(self) -> int:
        return encode_prompt(self._tokenizer, "")[0]

    @property
    def tokenizer_name(self) -> str:
        """By which the harness keeps tokenized requests apart."""
        return f"nnjax-{zlib.crc32(json.dumps(to_json(self._tokenizer)).encode())}"

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        return document_ids(
            self._tokenizer, string, starts=add_special_tokens is not False, ends=False
        )

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return ChatWriter(self._tokenizer).template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[Any], add_generation_prompt: bool = True
    ) -> str:
        writer = ChatWriter(self._tokenizer)
        if add_generation_prompt:
            return writer.prompt(chat_history)
        *earlier, last = chat_history  # whose text the model goes on with
        marked = last | {"content": last["content"] + PLACEHOLDER}
        return writer.transcript([*earlier, marked]).rpartition(PLACEHOLDER)[0]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        results = self._score([(context, rest) for _, context, rest in requests])
        for (texts, _, _), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Any]:
            ids = self.tok_encode(text)
            rolling = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            return list(map(make_disjoint_window, rolling))

        each = [windows(*request.args) for request in requests]
        scores = iter(self._score([window for own in each for window in own]))
        return [sum(next(scores)[0] for _ in own) for own in each]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike, answers = defaultdict(list), {}
        for number, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(number)
        for settings, numbers in alike.items():
            options = self._options(json.loads(settings))
            room = self.max_length - options["max_tokens"]
            for at in range(0, len(numbers), self.batch_size):
                batch = numbers[at : at + self.batch_size]
                prompts = [self.tok_encode(requests[n].args[0])[-room:] for n in batch]
                seeds = [(self._seed + n) % 2**32 for n in batch]
                found = self.session.complete(prompts, seed=seeds, **options)
                for n, completion in zip(batch, found, strict=True):
                    answers[n] = self._text(completion.ids, options["stop"])
                    self.cache_hook.add_partial("generate_until", requests[n].args, answers[n])
        return [answers[n] for n in range(len(requests))]

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """A context that is too long loses its start."""
        if longer := [len(rest) for _, rest in pairs if len(rest) > self.max_length]:
            raise InputError(
                f"A continuation has {longer[0]} tokens, and the model reads {self.max_length}."
            )
        sequences = [(context + rest)[-(self.max_length + 1) :] for context, rest in pairs]
        starts = [len(ids) - len(rest) for ids, (_, rest) in zip(sequences, pairs, strict=True)]
        return [
            (float(each.log_probabilities.sum(dtype=float)), bool(each.is_best.all()))
            for each in self.session.score(sequences, starts=starts, context=self.max_length)
        ]

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        given = dict(normalize_gen_kwargs(given, _ANSWER_TOKENS))
        options = {
            "max_tokens": given.pop("max_gen_toks"),
            "stop": [*filter(None, given.pop("until"))],
        }
        options |= {name: given.pop(name) for name in _SAMPLING if name in given}
        if not given.pop("do_sample", False):
            options["temperature"] = 0
        if given.pop("num_beams", 1) != 1 or given:
            raise InputError(f"The task asks for {', '.join(given) or 'beams'}, which nnjax lacks.")
        if options["max_tokens"] >= self.max_length:
            raise InputError(
                f"{options['max_tokens']} new tokens leave no room for a prompt in "
                f"{self.max_length}. Lower max_gen_toks, with --gen_kwargs."
            )
        return options

    def _text(self, ids: list[int], stops: list[str]) -> str:
        """Decoded apart from the prompt, and without special tokens."""
        hidden = {*hidden_in_replies(self._tokenizer), *getattr(self._tokenizer, "end_ids", ())}
        text = self._tokenizer.decode([token for token in ids if token not in hidden])
        for stop in stops:
            text = text.partition(stop)[0]
        return str(text)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
