"""How many tokens each replica takes, once the replicas are in place.

Shapes: E experts, S spare slots per rank.
"""

import numpy as np

# One expert's tokens on each rank that can run it.
_Shares = dict[int, int]


def best_quotas(load: np.ndarray, experts: np.ndarray) -> np.ndarray:
    """The tokens for the slots' `experts`, both `[ranks, S]`, that leave the lowest peak of `load`.

    This is a maximum flow under a rising limit. Tokens move from a rank over the limit, along a
    chain of shared experts, to one under it. Ranks with no such chain must share their tokens
    among themselves, so the limit rises to their mean.
    """
    ranks = len(experts)
    home, counts, rows = len(load) // ranks, load.tolist(), experts.tolist()
    work = load.reshape(ranks, -1).sum(axis=1).tolist()
    shares: dict[int, _Shares] = {}
    runs: list[list[_Shares]] = [[] for _ in rows]
    for rank, row in enumerate(rows):
        for expert in row:
            if expert < 0:
                continue
            if expert not in shares:
                shares[expert] = {expert // home: counts[expert]}
                runs[expert // home].append(shares[expert])
            shares[expert][rank] = 0
            runs[rank].append(shares[expert])
    limit = -(-sum(work) // ranks)
    for source in sorted(range(ranks), key=work.__getitem__, reverse=True):
        while work[source] > limit:
            limit = _drain(source, limit, work, runs)
    tokens = [[shares[e][rank] if e >= 0 else 0 for e in row] for rank, row in enumerate(rows)]
    return np.array(tokens, dtype=np.int64)


def _drain(source: int, limit: int, work: list[int], runs: list[list[_Shares]]) -> int:
    """Moves tokens from `source` to the nearest ranks under `limit`, and returns the new limit."""
    chains: dict[int, tuple[tuple[_Shares, int, int], ...]] = {source: ()}
    queue, moved = [source], False
    for giver in queue:
        for share in runs[giver]:
            for taker in share:
                if taker in chains or not share[giver]:
                    continue
                chain = chains[taker] = (*chains[giver], (share, giver, taker))
                queue.append(taker)
                if work[taker] >= limit:
                    continue
                tokens = min(work[source] - limit, limit - work[taker])
                for link, start, _ in chain:
                    tokens = min(tokens, link[start])
                for link, start, end in chain:
                    link[start] -= tokens
                    link[end] += tokens
                work[source] -= tokens
                work[taker] += tokens
                if work[source] == limit or not tokens:
                    return limit
                moved = True
    return limit if moved else -(-sum(work[rank] for rank in queue) // len(queue))
