"""How well a search finds the documents that belong to each query."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import numpy as np

_DEPTH = 10
_SCORES_AT_ONCE = 2**23
_GAINS = 1 / np.log2(np.arange(2, _DEPTH + 2))  # Of a right document at each rank


@dataclasses.dataclass(frozen=True)
class RetrievalReport:
    """Means over the distinct queries, from 0 to 1. A right document loses any tie.

    Attributes:
        recall_at_1: The share of a query's right documents that is found at the first place.
        recall_at_10: The same for the first ten places.
        mrr_at_10: 1 over the rank of the first right document, or 0 if that is above 10.
        ndcg_at_10: The discounted gain of the first ten places, over the best possible one.
        queries: How many distinct queries there are.
        documents: How many distinct documents each is searched among.
    """

    recall_at_1: float
    recall_at_10: float
    mrr_at_10: float
    ndcg_at_10: float
    queries: int
    documents: int

    def report(self) -> str:
        return f"Of {self.queries} queries among {self.documents} documents: {self}"

    def __str__(self) -> str:
        return (
            f"recall@1 {self.recall_at_1:.4f}, recall@10 {self.recall_at_10:.4f}, "
            f"MRR@10 {self.mrr_at_10:.4f}, nDCG@10 {self.ndcg_at_10:.4f}"
        )


def retrieval_report(
    queries: np.ndarray,
    documents: np.ndarray,
    similarity: Callable[[np.ndarray, np.ndarray], np.ndarray],
    right: Sequence[Collection[int]],
    copies: Sequence[int | None],
) -> RetrievalReport:
    """It holds the similarities of only a few queries at a time.

    Args:
        queries: (queries, width) vectors.
        documents: (documents, width) vectors.
        similarity: From two such matrices to a score for each query and document.
        right: The documents that each query should find.
        copies: The document that is each query's own text, if any. It is no wrong answer.
    """
    step, sums = max(_SCORES_AT_ONCE // len(documents), 1), np.zeros(4)
    for start in range(0, len(queries), step):
        for number, scores in enumerate(
            similarity(queries[start : start + step], documents), start
        ):
            wanted, copy = list(right[number]), copies[number]
            best = np.sort(scores[wanted])[::-1][:_DEPTH]
            scores[wanted if copy is None else [*wanted, copy]] = -np.inf
            ranks = np.array([n + (scores >= score).sum() for n, score in enumerate(best)])
            found = ranks[ranks < _DEPTH]  # From 0
            sums += (
                (found < 1).sum() / len(wanted),
                len(found) / len(wanted),
                1 / (found[0] + 1) if len(found) else 0,
                _GAINS[found].sum() / _GAINS[: len(best)].sum(),
            )
    first, recall, mrr, ndcg = (sums / len(queries)).tolist()
    return RetrievalReport(first, recall, mrr, ndcg, len(queries), len(documents))
