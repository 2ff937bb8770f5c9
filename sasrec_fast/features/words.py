"""Items' text as weighted hashes of words and of their pieces. It needs no download, and suits any script."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, pairwise

from ..data import Histories

_WORD = re.compile(r"[^\s!-/:-@\[-`{-~]+")  # not \w, which would split Hindi and Thai at their vowels
_LONGEST_TEXT = 1000
_PIECE = 4  # letters


def terms_of(texts: Sequence[str]) -> Histories:
    """Each text's distinct terms: its words, its pairs of words, and its words' pieces."""
    return Histories.from_lists(map(_terms, texts)).distinct()


def _terms(text: str) -> list[int]:
    words = _WORD.findall(unicodedata.normalize("NFKC", text[:_LONGEST_TEXT]).casefold())
    return [*chain.from_iterable(map(_of_word, words)), *(_hash(f"{a} {b}") for a, b in pairwise(words))]


@lru_cache(1 << 16)
def _of_word(word: str) -> list[int]:
    # Scripts from here on, such as Chinese, put no spaces between words, and say more with a letter.
    size, marked = 2 if max(word) >= "\u2e80" else _PIECE, f"<{word}>"
    return [_hash(word), *(_hash(marked[at : at + size]) for at in range(len(marked) - size + 1))]


def _hash(term: str) -> int:
    return zlib.crc32(term.encode(errors="replace")) >> 1
