"""How much work a table, and each split of it, deserves.

The unit of work is one evaluation of the likeness of two rows. Effort never affects a row's
probability, only how alike the parts of a split are.
"""

from __future__ import annotations

import math
from typing import NamedTuple

LARGEST_BLOCK = 2048  # A power of two. Its matrix takes 16 MB.

# Every table gets the same allowance, and a little more for each row. The allowance is divided
# by the columns, since they make each unit of work dearer.
_ALLOWANCE = 1.5e10
_BASE_EFFORT = 24

# Work for each row of a split from which a step is worth taking.
DETAIL_WORK = 16
TREE_WORK = 200
_SWAP_WORK = 800

_SETUP_WORK = 100_000  # The Python around a split by swaps.
_PASS_WORK = 0.1  # For each pair of rows in a block.
_LOOKBACK_WORK = 0.6  # For each pair of rows across blocks.
_LOOKBACK_SHARE = 0.3
_LONGEST_LOOKBACK = 8  # In blocks.
_FEWEST_PASSES, _MOST_PASSES = 4, 1000


class Search(NamedTuple):
    """How hard a split by swaps tries.

    Attributes:
        block: Rows that are split together, at most LARGEST_BLOCK.
        passes: How often each marked row is offered a swap.
        lookback: How many earlier rows a block is compared with one by one.
    """

    block: int
    passes: int
    lookback: int


def table_effort(rows: int, columns: int) -> float:
    """Work for each row of a table."""
    return _BASE_EFFORT + _ALLOWANCE / (max(rows, 1) * columns)


def split_work(effort: float, total: int, size: int, rows: int, wanted: int) -> float:
    """Work for each of `rows` rows, split on the way to selecting `size` of `total`.

    A split's stake is the part of a random sample's variance that it would cause. Each halving has
    twice the stake of the one before, on half the rows, so the late ones are the thorough ones.
    """
    stake = wanted**2 / rows / (size * (1 - size / total))
    return effort * total * math.pow(min(stake, 0.5), 0.75) / rows


def plan_search(rows: int, work: float) -> Search | None:
    """The search that `work` for each row buys, or None if it buys only a walk."""
    work -= _SETUP_WORK / rows
    if work < min(_SWAP_WORK, 2 * rows):
        return None
    # Larger blocks and more passes both help, so both grow as the root of the work.
    blocks = math.ceil(rows / min(16 * math.sqrt(work), LARGEST_BLOCK))
    block = math.ceil(rows / blocks)
    spare = work / block - 1
    lookback = min(int(_LOOKBACK_SHARE * spare / _LOOKBACK_WORK), blocks - 1, _LONGEST_LOOKBACK)
    passes = int((spare - lookback * _LOOKBACK_WORK) / _PASS_WORK)
    return Search(block, max(_FEWEST_PASSES, min(passes, block, _MOST_PASSES)), lookback * block)
