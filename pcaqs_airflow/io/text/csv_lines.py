"""Untidy CSV lines. DuckDB's lenient mode reads them, but also drops values without a word."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TextIO

SEPARATORS = ",;\t|"
_MOST_CHARACTERS = 2**26

Line = tuple[str, str]
"""The text, and the end of the row. A line end inside quotes is part of the text."""


def split_ends(file: TextIO, quote: str, delim: str) -> Iterator[Line]:
    mark, before = re.escape(quote or '"'), re.escape(f"{delim}{SEPARATORS}\ufeff")
    value = re.compile(rf"(?<![^{before}]) ?{mark}(?:[^{mark}]|{mark}{mark})*+(.?)")
    inside = False
    while line := file.readline(_MOST_CHARACTERS):
        if quote and quote in line:
            closings = value.findall(quote * inside + line)
            inside = closings[-1:] == [""]
        text = line if inside else line.rstrip("\r\n")
        yield text, line[len(text) :]


def are_untidy(lines: Iterable[Line]) -> bool:
    """Whether rows end in several ways, or one holds nothing but spaces."""
    first = ""
    for text, end in lines:
        first = first or end
        if end not in (first, "") or _is_spaces(text):
            return True
    return False


def tidied(lines: Iterable[Line], footer: int) -> Iterator[str]:
    """Rows that end alike, without the last `footer` that hold anything. Line numbers are kept."""
    held: deque[list[str]] = deque([[]])
    for text, end in lines:
        held[-1].append(("" if _is_spaces(text) else text) + "\n" * bool(end))
        if not footer or (not text.endswith(("\r", "\n")) and text.strip(f" {SEPARATORS}")):
            held.append([])
        if len(held) > footer + 1:
            yield from held.popleft()


def _is_spaces(text: str) -> bool:
    return text.isspace() and not text.strip(" \t")
