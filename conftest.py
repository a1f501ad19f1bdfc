import os
import secrets
import sys

import pytest

STAND_IN = os.environ.get("GALLEY_STAND_IN")
MARKERS = {"cuda": "gpu", "ascend": "npu"}
collect_ignore = [] if STAND_IN else ["runtime/tests/on_stand_in"]

# Tests contact nothing, and each takes one core so that they can run side by side.
os.environ.update(
    DO_NOT_TRACK="1",
    GALLEY_PLATFORM=STAND_IN or "cpu",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_ADDRESS="local",
    RAY_AUTH_TOKEN=secrets.token_hex(),
    RAY_USAGE_STATS_ENABLED="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_itemcollected(item):
    # galley.testing cannot mark its own tests, since other projects do not know our markers.
    if item.name == "test_an_episode_with_a_tool_call_equals_transformers":
        item.add_marker("slow")


def pytest_runtest_setup(item):
    for vendor, marker in MARKERS.items():
        if STAND_IN not in (None, vendor) and item.get_closest_marker(marker):
            pytest.skip(f"this is for {vendor}")


@pytest.fixture(autouse=True)
def close_worker_groups():
    yield
    groups = getattr(sys.modules.get("support.models"), "OPEN_GROUPS", [])
    while groups:
        groups.pop().close()
