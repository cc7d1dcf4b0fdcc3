"""Which heads share a group."""

from collections.abc import Callable
from itertools import combinations

import networkx
import torch
from torch import Tensor

Cost = Callable[[Tensor], Tensor]  # from (N, n) heads to the N costs of merging each row


def best_groups(cost: Cost, heads: int, size: int) -> Tensor:
    """(heads / size, size). Pairs are matched exactly; an odd factor is left to a local search."""
    groups = torch.arange(heads)[:, None]
    while size < heads and groups.shape[1] < size:
        pairs = torch.combinations(torch.arange(len(groups)))
        table = torch.zeros(len(groups), len(groups), dtype=torch.float64)
        table[pairs[:, 0], pairs[:, 1]] = cost(groups[pairs].flatten(1)).double()
        factor = size // groups.shape[1]
        chosen = _matched(table) if factor % 2 == 0 else _clustered(table + table.T, factor)
        groups = groups[torch.tensor(sorted(map(sorted, chosen)))].flatten(1)
    # Matching sees only parts of groups, so it can miss that the heads are well grouped already.
    candidates = groups.view(-1, size).sort().values, torch.arange(heads).view(-1, size)
    return min(candidates, key=lambda one: float(cost(one).sum()))


def _matched(table: Tensor) -> list[list[int]]:
    # Whole numbers, because the matching can stop short of the optimum on floats.
    weights = (table / (table.abs().max() + 1e-300) * 2**40).long().tolist()
    graph = networkx.Graph()
    graph.add_weighted_edges_from(
        (a, b, weights[a][b]) for a, b in combinations(range(len(table)), 2)
    )
    return [list(pair) for pair in networkx.min_weight_matching(graph)]


def _clustered(table: Tensor, size: int) -> list[list[int]]:
    """A greedy start, then the best swap until none lowers the sum of costs within groups."""
    count = len(table)
    labels = torch.full((count,), -1)
    for label in range(count // size):
        labels[(labels < 0).nonzero()[0]] = label
        for _ in range(size - 1):
            labels[
                table[:, labels == label].sum(1).masked_fill(labels >= 0, torch.inf).argmin()
            ] = label
    while True:
        to_group = table @ (labels[:, None] == labels).double()  # [a, b]: a's cost in b's group
        leaving = to_group.diagonal()[:, None] - to_group + table
        gain = (leaving + leaving.T).masked_fill(labels[:, None] == labels, 0)
        if not gain.max() > 1e-9 * table.abs().max():
            return [(labels == label).nonzero()[:, 0].tolist() for label in range(count // size)]
        a, b = divmod(int(gain.argmax()), count)
        labels[[a, b]] = labels[[b, a]]
