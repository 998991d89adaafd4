"""What the operator chooses, and the limits that are fixed."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nnjax._checks import check_int
from nnjax.errors import InputError

MOST_BODY_BYTES = 8 * 2**20
BODY_SECONDS = 60
STALL_SECONDS = 10  # for which a client may take nothing of its answer
SHUTDOWN_SECONDS = 60  # that requests get to finish
MOST_UNSENT_TOKENS = 512  # of one request; past that its choices wait for the client
MOST_UNSTREAMED_SCORES = 2**20
MOST_CHOICES = 64
MOST_ALTERNATIVES = 20
MOST_BIASES = 300
MOST_TOOLS = 128
MOST_MARKDOWN = 2**17  # characters
MOST_TEXTS = 2048
CHARACTERS_A_TOKEN = 64  # a longer text is refused without being tokenized
DEFAULT_CONTEXT = 4096


@dataclass(frozen=True, kw_only=True)
class Settings:
    names: Sequence[str]  # that the model answers to; the first is listed
    host: str = "127.0.0.1"
    api_key: str | None = field(default=None, repr=False)
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()
    slots: int = 8
    queue: int = 128
    context: int | None = None
    max_tokens: int = 16_384

    def __post_init__(self) -> None:
        check_int("--slots", self.slots, high=256)
        check_int("--queue", self.queue, low=0, high=100_000)
        check_int("--max-tokens", self.max_tokens, high=2**30)
        if self.context is not None:
            check_int("--context", self.context)
        key = self.api_key
        if key is not None and not (key and all("!" <= letter <= "~" for letter in key)):
            raise InputError("The API key must be ASCII without spaces, and not empty.")
