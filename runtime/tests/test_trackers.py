"""What Weights & Biases records of a run, read back from the real library's offline log."""

import struct
from contextlib import ExitStack

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from galley.errors import WorkerLost
from galley.run.folder import RunFolder
from galley.run.trackers import open_trackers
from support.runs import small_recipe

HEADER, BLOCK_BYTES, ENDS_A_RECORD = struct.Struct("<IHB"), 2**15, (1, 4)


@pytest.fixture(scope="module", autouse=True)
def wandb_service(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for kind in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{kind}_DIR", str(tmp_path_factory.mktemp("wandb")))
        # Listing the environment's packages and the host's hardware is most of a start's time.
        wandb.setup(wandb.Settings(x_disable_meta=True, x_disable_stats=True, console="off"))
        yield
        wandb.teardown()


def track_two_steps(path, error=None):
    recipe = small_recipe(path, "logging.wandb_project=tests")
    with RunFolder.claim(recipe, fresh=False) as folder, ExitStack() as stack:
        (track,) = open_trackers(recipe, folder, 0, stack)
        for step in (0, 1):
            track(step, {"train/reward": 0.5})
        if error:
            raise error


def logged(path, kind):
    """Returns the records of one kind from the run's log, which is in LevelDB's format."""
    (file,) = path.glob("wandb/offline-run-*/*.wandb")
    content, offset, pieces, records = file.read_bytes(), HEADER.size, b"", []
    while offset < len(content):
        if (left := -offset % BLOCK_BYTES) < HEADER.size:
            offset += left
        _, length, position = HEADER.unpack_from(content, offset)
        offset += HEADER.size + length
        pieces += content[offset - length : offset]
        if position in ENDS_A_RECORD:
            records.append(Record.FromString(pieces))
            pieces = b""
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def test_a_run_that_ends_well_is_finished(tmp_path):
    track_two_steps(tmp_path)
    assert [row.step.num for row in logged(tmp_path, "history")] == [0, 1]
    assert [end.exit_code for end in logged(tmp_path, "exit")] == [0]


@pytest.mark.parametrize("error", [WorkerLost, KeyboardInterrupt])
def test_a_run_that_raises_is_failed_and_the_error_goes_on(error, tmp_path):
    with pytest.raises(error):
        track_two_steps(tmp_path, error)
    assert [end.exit_code for end in logged(tmp_path, "exit")] == [1]


def test_a_service_that_does_not_tell_the_step_does_not_stop_training(
    tmp_path, monkeypatch, caplog
):
    def time_out(run):
        raise TimeoutError("no answer in 30 s")

    # Only a run that is online asks for the step. This one says that it is, and stays offline.
    monkeypatch.setattr(wandb.Run, "offline", False)
    monkeypatch.setattr(wandb.Run, "step", property(time_out))
    track_two_steps(tmp_path)
    assert "no answer in 30 s" in caplog.text
    assert wandb.run is None, "the W&B run was left open"
