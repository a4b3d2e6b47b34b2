"""What an engine is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Item_co = TypeVar("Item_co", covariant=True)
Result = TypeVar("Result")

Progress = Callable[[str, int, int], None]
"""Called with a label, the items done and the items in all."""


class Shard(Protocol[Item_co]):
    """A known number of items, which can only be read in order. A list is one."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Item_co]: ...


class Engine(Protocol):
    def map(
        self, function: Callable[[Item], Result], shards: Sequence[Shard[Item]], label: str
    ) -> Iterator[Result]:
        """Yield `function(item)` for every item of every shard, in order, in bounded memory."""
