"""A holdout shares no prompt with training."""

import pytest

from galley.data import survey as survey_module
from galley.data.audit import audit
from galley.data.stream import PromptStream
from galley.data.survey import survey
from galley.data.tasks import task_rows
from support.data import prompt_opener
from support.runs import write_jsonl


@pytest.fixture
def prompts(checkpoint):
    return prompt_opener(checkpoint)


def repeating(path, questions, copies):
    """Writes each question several times, with another answer and id each time."""
    rows = [(f"q{n}", f"{n}.{copy}") for copy in range(copies) for n in range(questions)]
    return write_jsonl(path, [{"prompt": q, "answer": a, "id": a} for q, a in rows])


def tokens(prompts):
    return {prompt.tokens for prompt in prompts}


def test_holdout_takes_a_tenth_of_a_file(prompts, tmp_path):
    (trained,), (held_out,) = prompts(repeating(tmp_path / "rows.jsonl", 30, 1))
    assert (len(trained), len(held_out), len(tokens([*trained, *held_out]))) == (27, 3, 30)


def test_a_large_file_that_repeats_its_prompts_trains_on_none_that_is_held_out(prompts, tmp_path):
    train, held_out = prompts(repeating(tmp_path / "rows.jsonl", 3000, 4))
    validation = audit(train, held_out)
    stream = PromptStream(train, seed=0)
    assert len(validation) == 200
    assert not tokens(validation) & tokens(stream.take(500))
    assert stream.position > 510, "some of the rows drawn had a held-out prompt"


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
@pytest.mark.parametrize(("questions", "copies", "held"), [(10, 20, 2), (2, 10, 1), (1, 20, 0)])
def test_few_prompts_leave_most_rows_to_training(
    algorithm, questions, copies, held, prompts, tmp_path, caplog
):
    train, held_out = prompts(repeating(tmp_path / "rows.jsonl", questions, copies), algorithm)
    validation = audit(train, held_out)
    trained = PromptStream(train, seed=0).take((questions - held) * copies)
    assert len(tokens(validation)) == held
    assert not tokens(validation) & tokens(trained)
    assert len({prompt.where for prompt in trained}) == len(trained), "no other row is lost"
    assert ("since the holdout has their prompt" if held else "No validation") in caplog.text
    assert "also in training" not in caplog.text


def test_no_part_of_a_mixture_trains_on_the_holdout_of_another(prompts, tmp_path):
    files = [repeating(tmp_path / f"{count}.jsonl", count, 1) for count in (40, 60)]
    exam = write_jsonl(tmp_path / "exam.jsonl", task_rows("first_digit", held_out=True).table)
    mixture = [{"source": str(source)} for source in (*files, exam, "first_digit")]
    train, held_out = prompts(mixture, sections={"validation": {"rows": 16}})
    validation = audit(train, held_out)
    assert len(validation) == 16
    assert not tokens(validation) & tokens(PromptStream(train, seed=0).take(900))
    found = survey(train, held_out, lambda prompts: [True] * len(prompts))
    assert found["validation rows also in training"] == {"count": 0}
    assert found["left out for the holdout"]["count"] >= 4


def test_overlap_with_a_part_of_training_is_not_stated_as_whole(
    prompts, tmp_path, caplog, monkeypatch
):
    exam = repeating(tmp_path / "exam.jsonl", 5, 1)
    train, validation = prompts(repeating(tmp_path / "rows.jsonl", 10_001, 1), validation=str(exam))
    audit(train, validation)
    assert "also in training: at least 5 " in caplog.text
    assert "of 10001 training rows were compared" in caplog.text
    monkeypatch.setattr(survey_module, "MAX_READ", 50)
    found = survey(train, validation, lambda prompts: [True] * len(prompts))
    assert found["validation rows also in training"]["among"] == "50 of 10001 training rows"
