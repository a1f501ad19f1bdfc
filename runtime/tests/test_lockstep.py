"""When a replica waits for its episodes' next turns, on a clock that the test moves."""

import asyncio

from galley.sampler import lockstep


def test_a_replica_stops_waiting_while_tools_are_too_slow(monkeypatch):
    clock, changed = [0.0], asyncio.Event()
    monkeypatch.setattr(lockstep, "_waited_seconds", lambda: clock[0])
    replica = lockstep.Lockstep(changed)

    async def waits_in_rollout(tool_seconds, *, is_stalled=True):
        with replica.expecting("episode", stall_seconds=100):
            was_on = replica.is_on
            waiting = asyncio.create_task(replica.wait(lambda: is_stalled))
            await asyncio.sleep(0)
            clock[0] += tool_seconds
            replica.open_request(0, "episode")
            changed.set()
            await waiting
        return was_on

    async def rollouts():
        # A slow tool that stalls nothing costs nothing.
        assert await waits_in_rollout(150, is_stalled=False)
        return [await waits_in_rollout(seconds) for seconds in (1, 150, 150, 1, 1)]

    assert asyncio.run(rollouts()) == [True, True, False, False, True]
