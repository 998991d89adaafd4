"""What speculative decoding gains and what a constraint costs, each beside plain decoding."""

from functools import partial
from typing import Any

from nnjax.bench._harness import QUICK, Contestant, Pace, contest
from nnjax.bench._models import open_session
from nnjax.bench.plan import BenchPlan
from nnjax.bench.row_format import Row
from nnjax.inference import TextSession
from nnjax.runtime import Backend

_TOKENS, _PACE = 128, Pace(9)
_PASSAGE = (
    "The lighthouse on the northern cape was built in 1874, after three ships had been lost on the "
    "reef in a single winter. Its first keeper, a retired sailmaker, climbed the 212 steps twice "
    "each night to trim the wick, and wrote down every passing vessel in a book that the town "
    "still owns. Electric light came in 1931, and the last keeper left forty years later. Today "
    "the tower holds a small museum, which opens on Sundays from May to September, and the cottage "
    "beside it is rented to people who study seabirds."
)
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
# Much of the first is forced, and the second is one string. In the last, each token needs a mask.
_SCHEMAS = {
    "records": ("Some people, in JSON:\n", {"type": "array", "items": _PERSON, "minItems": 50}),
    "prose": ("A story, as a JSON string:\n", {"type": "string", "minLength": 2000}),
    "numbers": (
        "Numbers, in JSON:\n",
        {"type": "array", "items": {"type": "integer", "maximum": 99}, "minItems": 99},
    ),
}


def speculation(plan: BenchPlan, backend: Backend, text: str, weight_format: str) -> list[Row]:
    """Drafts are right where a passage is copied, and mostly wrong where a play is continued."""
    opened = partial(open_session, plan, backend, weight_format)
    sessions = {"plain": opened(), "lookup": opened(draft="lookup")}
    tasks = {
        "copying": ([{"role": "user", "content": f"Repeat this text exactly:\n\n{_PASSAGE}"}], 0),
        "inventing": (text[:1500], 1),
    }
    rows = []
    for task, (prompt, temperature) in tasks.items():
        contestants: Any = {f"{task}, {name}": (session, {}) for name, session in sessions.items()}
        found, texts = _race(plan, f"speculation {weight_format}", contestants, prompt, temperature)
        if len(set(texts)) > 1:
            found[1].status, found[1].reason = "failed", "its text differs"
        rows += found
    return rows


def constraint(plan: BenchPlan, backend: Backend, text: str, weight_format: str) -> list[Row]:
    """Sampling under each schema, beside sampling freely."""
    session = open_session(plan, backend, weight_format)
    rows = []
    for task, (prompt, schema) in _SCHEMAS.items():
        both = {"free": {"end_ids": ()}, "schema": {"schema": schema}}
        contestants = {f"{task}, {name}": (session, options) for name, options in both.items()}
        rows += _race(plan, f"constraint {weight_format}", contestants, prompt, 1)[0]
    return rows


def _race(
    plan: BenchPlan,
    case: str,
    contestants: dict[str, tuple[TextSession, Any]],
    prompt: Any,
    temperature: float,
) -> tuple[list[Row], list[str]]:
    """Two rows and their texts. After the first call, the prompt is in the cache."""
    entered, texts = {}, []
    for name, (session, options) in contestants.items():
        rules = {"max_tokens": _TOKENS, "temperature": temperature, "seed": 0} | options
        call = partial(session.complete, prompt, **rules)
        result = call()
        entered[name] = Contestant(call, "tokens/s", len(result.ids))
        texts.append(result.text)
    base, row = contest(case, session.backend.name, entered, {}, QUICK if plan.quick else _PACE)
    row.note = f"{(row.value or 0) / (base.value or 1):.2f} times the rate of {base.subject}"
    return [base, row], texts
