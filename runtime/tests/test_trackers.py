"""What Weights & Biases records of a run, read back from the real library's offline log."""

import json
import struct
from contextlib import ExitStack

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from galley.errors import InputError, WorkerLost
from galley.journal import append_to_journal, rewind_journal
from galley.run.folder import RunFolder
from galley.run.sample_table import MAX_CHARACTERS, MAX_ROWS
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


def track_two_steps(path, error=None, keys=()):
    recipe = small_recipe(path, "logging.wandb_project=tests", *keys)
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


@pytest.mark.slow
def test_the_run_has_its_name_group_and_tags(tmp_path):
    keys = "logging={wandb_name: long answers, wandb_group: budgets, wandb_tags: [grpo, v2]}"
    track_two_steps(tmp_path / "named", keys=[keys])
    run = logged(tmp_path / "named", "run")[0]
    assert (run.display_name, run.run_group, run.tags) == (
        "long answers",
        "budgets",
        ["grpo", "v2"],
    )
    track_two_steps(tmp_path / "plain")
    assert logged(tmp_path / "plain", "run")[0].display_name == "plain"


@pytest.mark.parametrize("key", ["wandb_name=a", "wandb_group=a", "wandb_tags=[a]"])
def test_a_key_of_the_run_is_refused_without_a_project(key, tmp_path):
    with pytest.raises(InputError, match=r"no effect without logging\.wandb_project"):
        small_recipe(tmp_path, f"logging.{key}")


def test_a_tag_that_is_too_long_for_the_library_is_refused(tmp_path):
    with pytest.raises(ValueError, match="64"):
        wandb.Settings(run_tags=("a" * 65,))
    with pytest.raises(InputError, match="wandb_tags"):
        small_recipe(tmp_path, "logging.wandb_project=tests", f"logging.wandb_tags=[{'a' * 65}]")


def log_steps(path, steps, *keys, response):
    """Starts at the first of these steps, and logs each as the loop does."""
    recipe = small_recipe(path, "validation.every=2", "run.steps=7", *keys)
    with RunFolder.claim(recipe, fresh=False) as folder, ExitStack() as stack:
        folder.write_recipe(recipe)
        for journal in (folder.metrics_file, folder.samples_file):
            rewind_journal(journal, steps[0])
        trackers = open_trackers(recipe, folder, steps[0], stack)
        for step in steps:
            line = {"step": step, "split": "train", "response": response, "reward": 0.5}
            answers = [7, "seven", {"any": [7]}, None] * MAX_ROWS
            lines = [line | {"answer": answer} for answer in answers]
            lines.append(line | {"split": "val", "set": "quiz", "reward": None})
            append_to_journal(folder.samples_file, lines)
            append_to_journal(folder.metrics_file, [{"step": step, "train/reward": 0.5}])
            for track in trackers:
                track(step, {"train/reward": 0.5})


def tables(path):
    """Returns the rows of each table in the run's log, by step."""
    found, files = {}, next(path.glob("wandb/offline-run-*/files"))
    for row in logged(path, "history"):
        for item in row.item:
            if list(item.nested_key) == ["samples", "path"]:
                table = json.loads((files / json.loads(item.value_json)).read_text())
                cells = (zip(table["columns"], each, strict=True) for each in table["data"])
                found[row.step.num] = list(map(dict, cells))
    return found


@pytest.mark.slow
def test_tables_are_bounded_and_a_resumed_run_sends_each_once(tmp_path):
    project = "logging.wandb_project=tests"
    log_steps(tmp_path, range(3), response="missed")
    log_steps(tmp_path, range(3, 5), project, response="a" * MAX_CHARACTERS + " the end")
    sent = tables(tmp_path)
    assert list(sent) == [0, 2, 4]
    for step, rows in sent.items():
        assert [(row["step"], row["set"]) for row in rows] == [(step, None)] * MAX_ROWS + [
            (step, "quiz")
        ]
    assert [row["answer"] for row in sent[2][:4]] == ["7", "seven", '{"any": [7]}', None]
    assert sent[2][0]["response"] == "missed"
    assert sent[4][0]["response"].endswith("a\n[...]\n" + "a" * 3992 + " the end")

    next(tmp_path.glob("wandb/offline-run-*")).rename(tmp_path / "wandb" / "first start")
    log_steps(tmp_path, range(4, 8), project, response="resumed")
    assert [row.step.num for row in logged(tmp_path, "history")] == [5, 6, 7]
    responses = {step: {row["response"] for row in rows} for step, rows in tables(tmp_path).items()}
    assert responses == {6: {"resumed"}, 7: {"resumed"}}
