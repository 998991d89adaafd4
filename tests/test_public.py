import pytest

from tests import public

pytestmark = pytest.mark.core


def test_public_names_signatures_and_flags_are_those_that_were_pinned():
    pinned, now = set(public.PINNED.read_text(encoding="utf-8").splitlines()), set(public.lines())
    assert not pinned - now, "Programs rely on these. Only a new optional argument may change one."
    assert not now - pinned, "If these are meant to last, pin them: python -m tests.public"
