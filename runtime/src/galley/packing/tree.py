"""Finds the prefixes that samples have in common, and arranges them as a tree."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from galley.packing.batch import Sample

# A shared prefix adds kernel calls to every layer, so it has to spare a micro-batch this much.
MIN_SAVED_TOKENS = 24

Keys = NDArray[np.int32] | NDArray[np.int64]
"""Inputs with equal keys can be shared. The low 32 bits of a key are the token.

Under routing replay, the high bits are a hash of the token's routes.
"""


class Node(NamedTuple):
    """Stands for the tokens from `start` to `end` of every sample below it."""

    parent: int | None
    start: int
    end: int
    keys: Keys
    """Holds all the keys of one of those samples."""

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self.keys[self.start : self.end].astype(np.int32, copy=False)

    @property
    def length(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class PrefixTree:
    """Holds the samples' inputs with each shared prefix once. It may have several roots."""

    samples: Sequence["Sample"]
    nodes: list[Node]
    """They are in depth-first order."""
    last_nodes: list[int]
    """Lists the node of each sample's last input. A prefix of another sample may end inside it."""

    @classmethod
    def of(cls, samples: Sequence["Sample"], budget: int) -> Self:
        """Builds the tree for micro-batches of `budget` tokens."""
        leaves, leaf_of_sample = _longest_sequences(samples)
        nodes, node_of_leaf = _branch(leaves, budget)
        last_nodes = []
        for sample, leaf in zip(samples, leaf_of_sample, strict=True):
            last = node_of_leaf[leaf]
            while (
                nodes[last].start >= sample.input_tokens and (up := nodes[last].parent) is not None
            ):
                last = up
            last_nodes.append(last)
        return cls(samples, nodes, last_nodes)

    @property
    def tokens(self) -> int:
        return sum(node.length for node in self.nodes)

    def path(self, sample: int) -> list[int]:
        """Returns the nodes that hold a sample's inputs, from its root down."""
        path = [self.last_nodes[sample]]
        while (parent := self.nodes[path[-1]].parent) is not None:
            path.append(parent)
        return path[::-1]

    def select(self, samples: Sequence[int]) -> Self:
        """Returns the tree of some of the samples. A node that keeps one child is joined to it."""
        ends: dict[int, int] = {}
        for sample in samples:
            for index in self.path(sample):
                end = min(self.nodes[index].end, self.samples[sample].input_tokens)
                ends[index] = max(end, ends.get(index, 0))
        children = Counter(self.nodes[index].parent for index in ends)
        nodes: list[Node] = []
        renumbered: dict[int, int] = {}
        for index in sorted(ends):
            parent, start, _, keys = self.nodes[index]
            if parent is not None and children[parent] == 1:
                parent, start, _, _ = nodes.pop()
            elif parent is not None:
                parent = renumbered[parent]
            renumbered[index] = len(nodes)
            nodes.append(Node(parent, start, ends[index], keys))
        last_nodes = [renumbered[self.last_nodes[sample]] for sample in samples]
        return type(self)([self.samples[sample] for sample in samples], nodes, last_nodes)


def _longest_sequences(samples: Sequence["Sample"]) -> tuple[list[Keys], list[int]]:
    """Returns the inputs that are no prefix of others, sorted, and the one that holds each sample.

    Sorting brings the sequences with a common prefix together, and bytes sort at memory speed.
    """
    has_routes = any(sample.routes is not None for sample in samples)
    keys = [(_with_routes(s) if has_routes else s.inputs()).tobytes() for s in samples]
    leaves: list[bytes] = []
    leaf_of_sample = [0] * len(keys)
    for index in sorted(range(len(keys)), key=keys.__getitem__, reverse=True):
        if not (leaves and leaves[-1].startswith(keys[index])):
            leaves.append(keys[index])
        leaf_of_sample[index] = len(leaves) - 1
    dtype = np.int64 if has_routes else np.int32
    return [np.frombuffer(leaf, dtype) for leaf in leaves], leaf_of_sample  # type: ignore[misc]


def _with_routes(sample: "Sample") -> NDArray[np.uint64]:
    """Returns keys that differ where routes do, since a shared token can take only one route."""
    tokens = sample.inputs().astype(np.uint64)
    if sample.routes is None:
        return tokens
    routes = np.ascontiguousarray(sample.routes).reshape(len(tokens), -1)
    routes = routes.view(f"u{math.gcd(routes[0].nbytes, 4)}")  # wider words are fewer to multiply
    hashes: NDArray[np.uint64] = np.einsum("te,e->t", routes, _multipliers(routes.shape[1]))
    return hashes >> np.uint64(32) << np.uint64(32) | tokens


@cache
def _multipliers(count: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)


def _branch(leaves: list[Keys], budget: int) -> tuple[list[Node], list[int]]:
    """Returns the nodes of the sorted sequences' tree, and the last node of each sequence."""
    common = np.array([_common_tokens(*pair) for pair in pairwise(leaves)], np.int64)
    # A sequence adds to the tree what it does not have in common with the one before it.
    added = np.cumsum([len(leaf) for leaf in leaves] - np.append(0, common))
    nodes: list[Node] = []
    node_of_leaf: list[int] = []
    waiting: list[tuple[int, int, int | None]] = [(0, len(leaves), None)] if leaves else []
    while waiting:
        first, stop, parent = waiting.pop()
        start = 0 if parent is None else nodes[parent].end
        if stop - first == 1:
            node_of_leaf.append(len(nodes))
            nodes.append(Node(parent, start, len(leaves[first]), leaves[first]))
            continue
        end = int(common[first : stop - 1].min())
        forks = (first + 1 + np.flatnonzero(common[first : stop - 1] == end)).tolist()
        tokens_below = len(leaves[first]) - end + added[stop - 1] - added[first]
        if _is_worth_sharing(end - start, len(forks) + 1, budget / tokens_below):
            nodes.append(Node(parent, start, end, leaves[first]))
            parent = len(nodes) - 1
        waiting += [(*branch, parent) for branch in pairwise([first, *forks, stop])][::-1]
    return nodes, node_of_leaf


def _is_worth_sharing(tokens: int, branches: int, fraction_that_fits: float) -> bool:
    """Returns True if sharing a prefix saves enough tokens within a single micro-batch."""
    branches_in_microbatch = max(branches * min(fraction_that_fits, 1), 2)
    return tokens * (branches_in_microbatch - 1) >= MIN_SAVED_TOKENS


def _common_tokens(one: Keys, other: Keys) -> int:
    """Returns where two sequences first differ, given that neither is a prefix of the other."""
    return int((one[: len(other)] != other[: len(one)]).argmax())
