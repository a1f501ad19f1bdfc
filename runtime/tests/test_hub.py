"""Revisions and splits, with the real Hub clients."""

import pytest

import galley
from galley.errors import InputError

MIXTURE = "data.train=[{source: owner/sums}, {source: 'owner/more.v2:a@test'}, {source: addition}]"


def load(*overrides, recipe="qwen3/tiny"):
    return galley.load_recipe(recipe, overrides)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.path=.", "model.revision=v1"], "no effect on the local folder"),
        (["data.revision=v1"], "no effect on files and built-in tasks"),
        (["data.train=data/rows.jsonl", "data.revision=v1"], "no effect on files"),
        ([MIXTURE, "data.revision=v1"], r"names 2 Hub datasets.*write \{owner/sums: v1\}"),
        (["data.validation=owner/sums", "data.revision=v1"], r"write \{owner/sums: v1\}"),
        ([MIXTURE, "data.revision={owner/sum: v1}"], "no effect on owner/sum: .* owner/sums"),
        (["data.train=owner/sums", "data.revision=1.0"], "data.revision: should be a valid string"),
    ],
)
def test_a_revision_that_would_do_nothing_or_is_ambiguous_is_refused(overrides, expected):
    with pytest.raises(InputError, match=expected):
        load(*overrides)


def test_a_data_revision_belongs_to_a_repository():
    one = ["data.train=owner/sums:main", "data.revision=v1"]
    assert load(*one, "data.validation=owner/sums@test").data.revisions == {"owner/sums": "v1"}
    assert load(*one, "data.validation=owner/exam").data.revisions == {
        "owner/sums": "v1",
        "owner/exam": None,
    }
    by_name = "data.revision={owner/more.v2: v2, owner/exam: v3}"
    assert load(MIXTURE, "data.validation=owner/exam", by_name).data.revisions == {
        "owner/sums": None,
        "owner/more.v2": "v2",
        "owner/exam": "v3",
    }


def test_an_inherited_revision_lasts_as_long_as_its_repository(tmp_path):
    file = tmp_path / "pinned.yaml"
    file.write_text("model: {path: owner/m, revision: v1}\ndata: {train: owner/a, revision: v2}")
    same = load("model.path=owner/m", "data.train=owner/a@train[:9]", recipe=file)
    assert (same.model.revision, same.data.revision) == ("v1", "v2")
    other = load("model.path=owner/n", "data.train=addition", recipe=file)
    assert (other.model.revision, other.data.revision) == (None, None)

    file.write_text(
        "model: {path: owner/m}\n"
        "data: {train: owner/a, validation: owner/b.1, revision: {owner/a: v1, owner/b.1: v2}}"
    )
    assert load("data.validation=holdout", recipe=file).data.revision == {"owner/a": "v1"}


def test_default_run_folders_keep_their_released_names(tmp_path):
    file = tmp_path / "part.yaml"
    file.write_text("model: {path: owner/m}")
    assert load("data.train=owner/sums", "model.path=owner/m").run.dir == "runs/qwen3-tiny-223cc5"
    assert load("data.train=owner/sums", recipe=file).run.dir == "runs/part-009337"
    assert load("model.revision=v1").run.dir != load().run.dir
