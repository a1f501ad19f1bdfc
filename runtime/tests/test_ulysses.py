"""Context parallelism gives each rank its part of one rank's results, in few all-to-alls."""

from functools import partial

import pytest

from support.models import start_trainer
from support.ulysses import RANKS, attention, compare, convolution, delta_rule, gated_delta_net

CASES = [
    # The heads divide among the ranks, or share key heads, or need padding.
    *((partial(attention, *heads), 2) for heads in [(8, 4), (8, 1), (12, 6), (6, 2), (2, 2)]),
    *((partial(gated_delta_net, *heads), 2) for heads in [(4, 8), (6, 6), (2, 6)]),
    (partial(convolution, 10), 2),
    (partial(delta_rule, 6), 6),
]


@pytest.mark.slow
def test_each_operation_equals_one_ranks_and_takes_one_all_to_all_each_way(checkpoint):
    workers, _ = start_trainer(checkpoint, devices=RANKS)
    for case, exchanges in CASES:
        counts = workers.call("comparing", partial(compare, case))
        assert counts == [(exchanges, exchanges)] * RANKS, case
