"""The staleness bound, for any order in which groups finish."""

from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from galley.rollout.pacing import Pacing


def can_be_trained_in_time(started, version, pacing):
    """Plays the later steps, each of which takes the oldest groups."""
    left = sorted(started)
    while left:
        version += 1
        if version - left[0] > pacing.max_staleness:
            return False
        left = left[pacing.groups_per_step :]
    return True


@given(st.integers(1, 3), st.integers(0, 3), st.integers(1, 12), st.randoms())
def test_no_group_is_late_or_lost_and_no_step_waits_needlessly(size, bound, steps, random):
    pacing, started, finished, total = Pacing(size, bound), [], [], 0
    for version in range(steps):
        queued = [not is_done and random.random() < 0.3 for is_done in finished]
        renewed = [
            version if is_queued else first
            for first, is_queued in zip(started, queued, strict=True)
        ]
        groups = sorted(zip(renewed, finished, strict=True), key=lambda group: group[0])
        started, finished = [first for first, _ in groups], [is_done for _, is_done in groups]
        refills = [random.randint(1, size) for _ in range(random.choice([0, 0, 2]))]
        for wanted in (size, *refills):
            new = pacing.in_flight(wanted, steps - 1 - version) - len(started)
            started, finished = started + [version] * new, finished + [False] * new
            total += new
            while (chosen := pacing.choose(started, finished, wanted, version)) is None:
                done = [place for place, is_done in enumerate(finished) if is_done]
                for other in combinations(done, wanted):
                    rest = [first for place, first in enumerate(started) if place not in other]
                    assert not can_be_trained_in_time(rest, version, pacing)
                finished[random.choice([p for p in range(len(started)) if p not in done])] = True
            assert len(chosen) == wanted
            for place in reversed(chosen):
                assert finished.pop(place)
                assert version - started.pop(place) <= bound
            total -= wanted
    assert (total, started) == (0, [])


def test_a_slow_group_is_passed_over_until_it_is_due():
    pacing, finished = Pacing(groups_per_step=1, max_staleness=2), [False, True, True]
    assert pacing.choose([0, 0, 1], finished, 1, version=1) == [1]
    assert pacing.choose([0, 1, 2], finished, 1, version=2) is None
