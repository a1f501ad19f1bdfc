"""These tests run over a stand-in device: `hatch run test-stand-in`."""

import pytest

from galley.platform import detect_platform


@pytest.fixture
def platform():
    return detect_platform()


@pytest.fixture
def device(platform):
    return platform.claim_device(0, 1)


@pytest.fixture
def waits():
    """Gives the causes of the host waits since its last call."""
    from strict_device.waits import counts

    def since_last_call():
        causes = [site.partition(" at ")[0] for site in counts.elements()]
        counts.clear()
        return sorted(causes)

    counts.clear()
    return since_last_call
