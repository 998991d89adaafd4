"""Who may reuse the tokens that an idle row still holds.

A reused prefix shortens the time to the first token. If any common prefix were reused, a client
could guess another's prompt a token at a time. So a request gets one only if it can learn nothing
by it: it has the same owner, or it repeats the whole of the row's prompt and answer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nnjax.decoding.job import Job
from nnjax.decoding.scheduler import Scheduler


@dataclass(frozen=True)
class Exchange:
    """A row's last prompt and answer, as ids and as text. Both are empty without an answer."""

    ids: list[int] = field(default_factory=list)
    text: str = ""  # which may tokenize another way
    owner: str = ""

    def is_known(self, ids: list[int], text: str, owner: str) -> bool:
        """To whoever sends this prompt."""
        return bool(
            (self.owner and owner == self.owner)
            or (self.text and text.startswith(self.text))
            or (self.ids and ids[: len(self.ids)] == self.ids)
        )


def choose_row(
    idle: Mapping[int, Exchange], scheduler: Scheduler, job: Job, transcript: str, owner: str
) -> tuple[int, bool]:
    """A row, and whether the job may reuse its tokens. `idle` has the longest idle first."""
    known = {row for row in idle if idle[row].is_known(job.window, transcript, owner)}
    reusable = {row: scheduler.reusable(row, job.window) if row in known else 0 for row in idle}
    # A few shared tokens, such as a template's start, are not worth evicting a chat for.
    worthwhile = [row for row in idle if 2 * reusable[row] >= len(scheduler.kept[row])]
    row = max(worthwhile, key=reusable.__getitem__, default=next(iter(idle)))
    return row, row in known
