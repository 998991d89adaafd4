"""The bytes of a single token, which may be only part of a character."""

from nnjax.data._pretrained import PretrainedTokenizer
from nnjax.data._tokenizers import ByteTokenizer, Tokenizer
from nnjax.data.bpe import BPETokenizer

# GPT-2's files show a printable byte as itself, and number the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted(set(range(256)).difference(_PRINTABLE))
BYTE_LETTERS = [chr(256 + _OTHERS.index(x) if x in _OTHERS else x) for x in range(256)]


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """As it is spelled in the middle of a text."""
    if isinstance(tokenizer, ByteTokenizer):
        return bytes([token])
    if isinstance(tokenizer, BPETokenizer):
        return tokenizer._bytes[token]
    # Said twice, since some tokenizers drop the space that starts a text.
    once, twice = (tokenizer.decode([token] * n) for n in (1, 2))
    if "\ufffd" in once and isinstance(tokenizer, PretrainedTokenizer):
        name = tokenizer._tokenizer.id_to_token(token)
        if tokenizer._is_byte(token):
            return bytes.fromhex(name[3:5])
        if set(name).issubset(BYTE_LETTERS):
            return bytes(map(BYTE_LETTERS.index, name))
    return (twice[len(once) :] or once).encode()
