"""The device check's baseline finds a micro-batch that fits."""

import pytest
import torch

from device_check import plain_step


def seconds_on_a_device_for(samples, monkeypatch):
    def timed_steps(folder, prompts, new_tokens, samples_at_once, steps):
        if samples_at_once > samples:
            raise torch.OutOfMemoryError("out of memory")
        return [1 / samples_at_once]

    monkeypatch.setattr(plain_step, "_timed_steps", timed_steps)
    prompts = torch.zeros(16, 4)
    return plain_step.plain_step_seconds(None, prompts, 4, microbatch_tokens=128, steps=1)


def test_the_micro_batch_is_halved_until_it_fits(monkeypatch):
    assert seconds_on_a_device_for(5, monkeypatch) == [1 / 4]


def test_a_device_without_room_for_one_sample_is_reported(monkeypatch):
    with pytest.raises(torch.OutOfMemoryError):
        seconds_on_a_device_for(0, monkeypatch)
