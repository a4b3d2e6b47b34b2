"""What an engine is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Generic, Protocol, TypeVar

Item = TypeVar("Item")
Item_co = TypeVar("Item_co", covariant=True)
Extra = TypeVar("Extra")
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


def paired(
    shards: Sequence[Shard[Item]], extras: Iterable[Extra]
) -> Sequence[Shard[tuple[Item, Extra]]]:
    """Give each item the next of `extras`. A worker then gets its own, and not everyone's."""
    remaining = iter(extras)
    return [_Paired(shard, list(islice(remaining, len(shard)))) for shard in shards]


@dataclass(frozen=True, slots=True)
class _Paired(Generic[Item, Extra]):
    shard: Shard[Item]
    extras: list[Extra]

    def __len__(self) -> int:
        return len(self.shard)

    def __iter__(self) -> Iterator[tuple[Item, Extra]]:
        return zip(self.shard, self.extras, strict=True)
