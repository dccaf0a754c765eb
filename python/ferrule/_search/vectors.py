"""The arithmetic of embeddings. Only this module needs numpy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ferrule._support import extras
from ferrule.errors import UsageError

extras.require("numpy", "embed")

import numpy as np  # noqa: E402
from numpy.typing import NDArray  # noqa: E402

Array = NDArray[np.float32]

#: What the best keyword match gains, in standard deviations of the tools' similarity to the query.
#: From 1 to 3, recall@5 on ToolE moves by under a point. At 0 it is three points lower.
_KEYWORD_WEIGHT = 2.0


def unit_rows(result: object, count: int, width: int | None) -> Array:
    """What `embed` returned for `count` texts, with each vector scaled to length 1."""
    try:
        rows = np.asarray(result, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise UsageError(f"embed must return vectors of numbers, all of one length: {error}") from None
    if rows.ndim != 2 or len(rows) != count or not rows.size:
        got = f"the shape {rows.shape}" if rows.ndim else type(result).__name__
        raise UsageError(f"embed must return one vector for each text; for {count} it returned {got}")
    if width not in (None, rows.shape[1]):
        raise UsageError(f"embed returned vectors of length {rows.shape[1]}, and earlier of length {width}")
    if not np.isfinite(rows).all():
        raise UsageError("embed returned a vector with NaN, None or infinity in it")
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.where(lengths, lengths, 1), dtype=np.float32)


class Vectors:
    """One for each tool of a set."""

    def __init__(self, rows: Sequence[Array]) -> None:
        self._matrix = np.array(rows)

    def best(self, query: Array, keyword_scores: Mapping[int, float], limit: int) -> list[int]:
        """Positions, the best first. Both kinds of score are scaled, so that neither's units matter."""
        # Not `@`: BLAS would wake a thread on every core, which takes longer than the sum on a busy machine.
        scores = np.einsum("ij,j->i", self._matrix, query)
        scores = (scores - scores.mean()) / (scores.std() or 1)
        if keyword_scores:
            gains = np.array(list(keyword_scores.values()))
            scores[list(keyword_scores)] += _KEYWORD_WEIGHT * gains / gains.max()
        best = np.flatnonzero(scores >= np.partition(scores, -limit)[-limit])
        return [int(position) for position in best[np.argsort(-scores[best], kind="stable")[:limit]]]
