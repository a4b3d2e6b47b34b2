"""How much work a table, and each split of it, deserves.

The unit of work is one evaluation of the likeness of two rows. Effort never affects a row's
probability, only how alike the parts of a split are.
"""

from __future__ import annotations

import math

from pcaqs_airflow.core.balance.swaps import LARGEST_BLOCK, Search
from pcaqs_airflow.core.balance.balancer import P

# Work for each row of a split at which a step starts to pay.
DETAIL_WORK = 16
TREE_WORK = 200
_SWAP_WORK = 500

_SETUP_WORK = 100_000  # The Python around a split by swaps.
_PASS_WORK = 0.1  # For each pair of rows in a block.
_LOOKBACK_WORK = 0.6
_FEWEST_PASSES, _MOST_PASSES = 4, 1000
_LONGEST_LOOKBACK = 8  # In blocks.


def work_per_row(effort: float, total: int, size: int, rows: int, wanted: int) -> float:
    """Share out the work for selecting `size` of `total` rows to one split of `rows` rows.

    The split's stake is the part of a random sample's variance that it would cause. Each halving
    has twice the stake of the one before, on half the rows, so the late ones are the thorough ones.
    """
    stake = wanted**2 / rows / (size * (1 - size / total))
    return float(effort * total * min(stake, 0.5) ** 0.75 / rows)


def plan_search(rows: int, work: float) -> Search | None:
    """The search that `work` for each row buys, or None if a walk is all it buys."""
    work -= _SETUP_WORK / rows
    if work < min(_SWAP_WORK, 2 * rows):
        return None
    blocks = (
        math.ceil(rows / min(P.get("bk", 16) * math.sqrt(work), LARGEST_BLOCK) - 1e-9)
        if rows * 2 > work
        else math.ceil(rows / LARGEST_BLOCK)
    )
    block = math.ceil(rows / blocks)
    spare = work / block - 1
    lookback = min(int(0.3 * spare / _LOOKBACK_WORK), blocks - 1, _LONGEST_LOOKBACK)
    passes = int((spare - lookback * _LOOKBACK_WORK) / _PASS_WORK)
    return Search(block, max(_FEWEST_PASSES, min(passes, block, _MOST_PASSES)), lookback * block)
