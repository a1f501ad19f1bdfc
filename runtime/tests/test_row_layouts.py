"""The usual layouts of rows are read whole."""

import pytest

from galley import InputError
from galley.data.fields import ArrowRow
from galley.data.options import read_options
from support.chat import chat

NAN = float("nan")
SYSTEM = {"role": "system", "content": "S"}


@pytest.fixture
def model(under):
    return under("chatml")


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": "7"},
        {"problem": "Q", "generated_solution": "So 7.", "expected_answer": "7"},
        {"question": "Q", "final_answer": "7", "r1_solution_1": "So 7.", "difficulty": 3.5},
        {"prompt": chat("Q"), "reward_model": {"ground_truth": "7"}, "data_source": "sums"},
        {"prompt": '[{"role": "user", "content": "Q"}]', "reward_model": "{'ground_truth': '7'}"},
        {"instruction": "Q", "input": "", "output": "7"},
        {"instruction": "Q", "input": NAN, "output": "7"},
        {"input": "Q", "target": "7"},
        {"messages": chat("Q", "7"), "label": "safe", "images": "[]", "functions": ["f"]},
        {"prompt": "Q", "op1": 3, "op2": 4, "answer": "7", "choices": [{"index": 0}]},
        {"prompt": None, "messages": chat("Q", "7")},
        {"messages": chat("Q", "<think>Is it 6?</think>7")},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "7"}]},
        {"conversations": {"from": ["human", "gpt"], "value": ["Q", "7"]}},
        {"conversations": ["Q", "7"]},
        {"conversation": [{"input": "Q", "output": "7"}]},
        {"messages": "[{'role': 'user', 'content': 'Q'}\n {'role': 'ai', 'content': '7'}]"},
        {"messages": [{"role": "system", "content": None}, *chat("Q", "7")]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: 7"},
        {"question": "Q", "answer": None, "ground_truth": "7"},
        {"prompt": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\n", "gold": "7"},
        {"prompt": "<|im_start|>user\nQ<|im_end|>\n", "target": "7"},
        {" Question": "Q", "Final Answer": "7"},
        {"prompt": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "answer": "7"},
    ],
    ids=lambda row: "-".join(row),
)
def test_usual_layouts_need_no_setup(row, model):
    assert model.show(row, "grpo") == "user\nQ$\nassistant\n"
    assert model.encode(row, "grpo").row["answer"] == "7"


def test_any_other_layout_is_mapped(model):
    row = {"text": "Q", "meta": {"gold": "7"}, "answer": "no", "doc": "D", "picks": ["x", "y"]}
    columns = {"prompt": "text", "answer": "meta.gold", "context": "doc", "options": "picks"}
    prompt = model.encode(row, "grpo", columns=columns)
    assert (prompt.question, prompt.row["answer"]) == ("D\n\nQ\n\nA. x\nB. y", "7")
    assert read_options(prompt.row) == {"A": "x", "B": "y"}
    with pytest.raises(InputError, match=r"data.columns.prompt .* Did you mean 'text'"):
        model.encode(row, "grpo", columns={"prompt": "txt"})


@pytest.mark.parametrize("blank", [" ", None, NAN])
def test_a_blank_cell_is_not_taken_from_another_column(blank, model):
    row = {"prompt": "Q", "answer": blank, "completion": blank, "solution": "7"}
    assert model.encode(row, "grpo").row["answer"] is blank
    with pytest.raises(InputError, match="the field 'completion' is empty"):
        model.encode(row)


@pytest.mark.parametrize("value", [["a", "b"], [], {"a": 1}, True, float("inf")], ids=str)
def test_only_text_and_numbers_are_trained_on(value, model):
    with pytest.raises(InputError, match="'output'"):
        model.encode({"instruction": "Q", "output": value})


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"choices": ["x", "y", "z"], "answer": 1}, 1),
        ({"choices": '["x", "y", "z"]', "answer": "B"}, "B"),
        ({"options": ["A)x", "B)y", "C) z"], "correct": "B"}, "B"),
        ({"options": {"A": "x", "B": "y", "C": "z", "D": None}, "answer": None, "label": "B"}, "B"),
        ({"choices": {"text": ["x", "y", "z"], "label": ["1", "2", "3"]}, "answerKey": "2"}, "B"),
        ({"choices": [{"label": k, "text": v} for k, v in ("Ax", "By", "Cz")], "answer": "B"}, "B"),
        ({"A": "x", "B": "y", "C": "z", "D": "", "answer": "B"}, "B"),
        ({"Option A": "x", "Option B": "y", "Option C": "z", "answer": "B"}, "B"),
        ({"option1": "x", "option2": "y", "option3": "z", "answer": 2}, "B"),
        ({"choices": "['x' 'y'\n 'z']", "answer": "B"}, "B"),
        ({"options": {"(b)": "y", "(a)": "x", "(c)": "z"}, "answer": "B"}, "B"),
        ({"options": [{"key": k, "value": v} for k, v in ("Ax", "By", "Cz")], "answer": "B"}, "B"),
        ({"option_0": "x", "option_1": "y", "option_2": "z", "label": 1}, "B"),
        ({"answer0": "x", "answer1": "y", "answer2": "z", "label": 1}, "B"),
        ({"a": "x", "b": "y", "c": "z", "answer": "b"}, "b"),
        ({"options": "A. x\nB. y\nC. z", "solution": "So B.", "answer": "B"}, "B"),
    ],
)
def test_options_are_shown_under_letters(fields, answer, model):
    for question in ("Q", chat("Q")):
        prompt = model.encode({"question": question, **fields}, "grpo")
        assert (prompt.question, prompt.row["answer"]) == ("Q\n\nA. x\nB. y\nC. z", answer)


def test_an_instruction_is_not_trained_without_its_input(model):
    with pytest.raises(InputError, match="'input' must be text"):
        model.encode({"instruction": "Sort", "input": [2, 1], "output": "1 2"})


@pytest.mark.parametrize(
    "output",
    [
        "User: Hi\nAssistant: Hello",
        '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]',
        '[{"speaker": "Ann", "text": "Hi"}]',
    ],
)
def test_a_dialogue_that_the_prompt_asks_for_stays_text(output, model):
    shown = model.show({"instruction": "Hi, write a dialogue", "output": output})
    assert shown == f"user\nHi, write a dialogue$\nassistant\n[{output}$]"


@pytest.mark.parametrize("answer", [{"answer": 1}, {"answer": "1"}, {"answerKey": "B"}])
def test_an_index_is_trained_as_its_letter(answer, model):
    assert model.show({"question": "Q", "choices": ["x", "y"]} | answer).endswith("[B$]")


def test_a_right_answer_is_shuffled_among_the_wrong_ones(model):
    letters = set()
    for number in range(20):
        wrong = {"Incorrect Answer 1": "no", "Incorrect Answer 2": "never"}
        prompt = model.encode({"Question": "Q", "Correct Answer": f"r{number}"} | wrong, "grpo")
        letter = prompt.row["answer"]
        assert f"\n{letter}. r{number}" in prompt.question
        assert read_options(prompt.row)[letter] == f"r{number}"
        letters.add(letter)
    assert letters == {"A", "B", "C"}


def test_options_stand_before_the_first_answer_to_learn(model):
    shown = model.show({"messages": chat("Q", "B", "Why?", "So"), "options": ["x", "y"]})
    assert shown == "user\nQ\n\nA. x\nB. y$\nassistant\n[B$]\nuser\nWhy?$\nassistant\n[So$]"


@pytest.mark.parametrize(
    "fields",
    [
        {"history": chat("Q", "A")},
        {"history": chat("Q")},
        {"context": chat("Q", "A")},
        {"conversation": chat("Q, reworded", "A")},
        {"dialogue": "User: Q\nAssistant: A"},
        {"article": "A"},
        {"story": "Once"},
        {"choices": [{"text": "A", "finish_reason": "stop"}] * 2},
        {"reasoning": "high"},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_a_copy_of_the_response_stays_out_of_the_prompt(fields, model):
    assert model.show({"prompt": "Q", "response": "A"} | fields) == "user\nQ$\nassistant\n[A$]"


@pytest.mark.parametrize(
    "text",
    ['[{"from": "Oslo", "value": 1}] is a trip', '[{"role": "user", "content": "x"}] Valid?'],
)
def test_text_that_begins_with_json_stays_text(text, model):
    assert model.show({"prompt": text, "response": text}) == f"user\n{text}$\nassistant\n[{text}$]"


def test_a_reading_question_is_trained_on_its_first_answer(model):
    row = {"context": "C", "question": "Q", "answers": {"text": ["A", "An"], "start": [0, 0]}}
    assert model.show(row) == "user\nC\n\nQ$\nassistant\n[A$]"


def test_a_mapped_prompt_is_not_joined_by_the_instruction_that_it_translates(model, caplog):
    row = {"instruction": "Hello", "german": "Hallo", "output": "A"}
    assert model.show(row, columns={"prompt": "german"}) == "user\nHallo$\nassistant\n[A$]"
    assert caplog.messages == [
        "The field 'instruction' is not shown to the model (first at row 1)."
    ]


@pytest.mark.parametrize("name", ["system", "options", "context", "input", "reasoning"])
def test_a_mapped_response_loses_its_usual_meaning(name, model):
    shown = model.show({"question": "Q", name: "A"}, columns={"response": name})
    assert shown == "user\nQ$\nassistant\n[A$]"


def test_doubtful_responses_are_warned_of(model, caplog):
    shown = model.show({"messages": chat("Q1", "", "Q2", "A2"), "label": False})
    assert shown == "user\nQ1$\nassistant\n$\nuser\nQ2$\nassistant\n[A2$]"
    assert caplog.messages == [
        "A row whose 'label' is false is trained on (first at row 1).",
        "An assistant's empty turn is not trained on (first at row 1).",
    ]


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"question": "Q (A) x (B) y", "choices": ["x", "y"]}, "Q (A) x (B) y"),
        ({"question": "x or y?", "choices": ["x", "y"]}, "x or y?\n\nA. x\nB. y"),
        ({"question": "a + b?", "a": 1, "b": 2, "c": 3}, "a + b?"),
        ({"question": "Q", "context": "C"}, "C\n\nQ"),
        ({"Question": "Q", "Body": "C"}, "C\n\nQ"),
        ({"question": "Q", "contexts": ["C1", "C2"], "instruction": "I"}, "I\n\nC1\n\nC2\n\nQ"),
        ({"question": "Q", "documents": [{"title": "T", "text": "C"}]}, "T\n\nC\n\nQ"),
        ({"question": "Q", "context": {"title": ["T"], "sentences": [["C"]]}}, "T\n\nC\n\nQ"),
        ({"question": {"stem": "Q", "choices": ["x", "y"]}}, "Q\n\nA. x\nB. y"),
        ({"prompt": "C, so Q", "context": "C"}, "C, so Q"),
        ({"instruction": "Add 2 to", "input": 2}, "Add 2 to\n\n2"),
        ({"prompt": "Q", "input": "I"}, "Q\n\nI"),
        ({"prompt": "Human: a\n\nAssistant: b\n\nWho?"}, "Human: a\n\nAssistant: b\n\nWho?"),
        ({"prompt": "[1, 2] + [3]?"}, "[1, 2] + [3]?"),
    ],
)
def test_what_bears_on_a_question_is_shown_once(row, question, model):
    assert model.encode(row, "grpo").question == question


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q2", "output": "A2", "history": [["Q1", "A1"]], "system": "S"},
        {"query": "Q2", "response": "A2", "history": '[["Q1", "A1"]]', "system_prompt": "S"},
        {"prompt": "Q2", "response": "A2", "context": [SYSTEM, *chat("Q1", "A1")]},
        {"prompt": [SYSTEM, *chat("Q1", "A1", "Q2")], "completion": chat("", "A2")[1:]},
        {"prompt": [SYSTEM, *chat("Q1", "A1")], "completion": chat("Q2", "A2")},
        {"prompt": [SYSTEM, *chat("Q1", "A1", "Q2")], "completion": chat("Q1", "A1", "Q2", "A2")},
        {"messages": chat("Q1", "A1", "Q2"), "response": "A2", "system": "S"},
        {"prompt": "Q2", "response": "A2", "history": [SYSTEM, *chat("Q1", "A1", "Q2", "A2")]},
        {"prompt": "Q2", "response": "A2", "conversation": [SYSTEM, *chat("Q1", "A1", "Q2")]},
        {"prompt": "Q2", "chosen": [SYSTEM, *chat("Q1", "A1", "Q2", "A2")]},
        {
            "system": [{"type": "text", "text": "S"}],
            "history": [{"user": "Q1", "assistant": "A1"}],
            "prompt": "Q2",
            "completion": None,
            "response": "A2",
        },
        {
            "prompt": "System: S\n\nHuman: Q1\n\nAssistant: A1\n\nHuman: Q2\n\nAssistant:",
            "chosen": "A2",
        },
    ],
)
def test_earlier_turns_are_shown_and_not_trained(row, model):
    assert model.show(row) == "system\nS$\nuser\nQ1$\nassistant\nA1$\nuser\nQ2$\nassistant\n[A2$]"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Q1", "A1", "Q2", "A2"), "answer": "2", "prompt": "Q1"},
        {"conversation": chat("Q1", "A1", "Q2", "A2", "Thanks")},
        {"text": "### Human: Q1### Assistant: A1### Human: Q2### Assistant: A2"},
        {"chat": "USER: Q1\n\n\nASSISTANT: A1 <|endoftext|>\n\n\nUSER: Q2\nASSISTANT: A2"},
        {"messages": chat("Q1", "A1<|im_end|>", "Q2", "A2<|im_end|>\n")},
        {"chosen": "\n\nHuman: Q1\n\nAssistant: A1\n\nHuman: Q2\n\nAssistant: A2"},
    ],
)
def test_every_answer_of_a_whole_conversation_is_trained(row, model):
    assert model.show(row) == "user\nQ1$\nassistant\n[A1$]\nuser\nQ2$\nassistant\n[A2$]"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "yes", "rejected": "no"},
        {"prompt": chat("Q"), "chosen": chat("", "yes")[1:], "rejected": chat("", "no")[1:]},
        {"chosen": chat("Q", "yes"), "rejected": chat("Q", "no")},
        {"messages": chat("Q", "yes"), "chosen": "yes", "rejected": "no"},
        {"messages": chat("Q", "yes"), "rejected_response": "no"},
        {"context": chat("Q"), "chosen": "yes", "rejected": "no"},
        {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": " yes", "rejected": " no"},
        {"prompt": "[INST] Q [/INST]", "chosen": chat("Q", "yes"), "rejected": chat("Q", "no")},
        {"conversation": chat("Q", "so"), "chosen": chat("Q", "yes"), "rejected": chat("Q", "no")},
        {
            "input": {"messages": chat("Q")},
            "preferred_output": chat("", "yes")[1:],
            "non_preferred_output": chat("", "no")[1:],
        },
        {"prompt": "Q", "chosen": chat("Q", "yes"), "rejected": chat("Q", "no")},
        {"instruction": "Q", "input": "", "chosen_response": "yes", "rejected_response": "no"},
        {"chosen": "\n\nHuman: Q\n\nAssistant: yes", "rejected": "\n\nHuman: Q\n\nAssistant: no"},
        {
            "prompt": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n",
            "chosen": "yes<|im_end|>\n",
            "rejected": "no<|im_end|>\n",
        },
    ],
)
def test_preference_layouts_share_one_prompt(row, model):
    prompt = "system\nS$\nuser\nQ$\nassistant\n"
    assert model.show(row | {"system": "S"}, "dpo") == f"{prompt}[yes$] | {prompt}[no$]"


def test_answers_to_different_questions_are_no_preference(model):
    with pytest.raises(InputError, match="must first differ in an assistant's turn"):
        model.encode({"chosen": chat("Q", "yes"), "rejected": chat("R", "no")}, "dpo")


def test_system_prompt_goes_only_where_there_is_none(model):
    rows = [{"prompt": "Q"}, {"prompt": [SYSTEM, *chat("Q")], "system": "Also."}]
    assert [model.show(row, "grpo", system_prompt="Be brief.") for row in rows] == [
        "system\nBe brief.$\nuser\nQ$\nassistant\n",
        "system\nAlso.\n\nS$\nuser\nQ$\nassistant\n",
    ]


def test_nulls_that_arrow_adds_are_not_shown(under):
    function = {"name": "f", "arguments": {"a": 1, "b": None}}
    answer = {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}
    row = {"messages": [*chat("Q"), answer]}
    assert '{"a": 1, "b": null}' in under("qwen3").show(row)
    assert '{"a": 1}' in under("qwen3").show(ArrowRow(row))


def test_the_report_names_what_is_used_and_what_is_left_out(model, caplog):
    encoder = model.encoder("grpo", columns={"ignore": ["passage"]})
    question = [{"role": "user", "content": "Q", "name": "Ann"}]
    first = {"Question": question, "choices": ["x"], "answer": 0, "id": 1, "passage": "P"}
    assert encoder.encode(first | {"context": {"a": 1}}, "row 1").question == "Q\n\nA. x"
    assert encoder.report.describe() == (
        "uses Question (prompt), choices (options), answer; "
        "leaves out id, passage, context, a turn's name"
    )
    encoder.encode({"question": "Q", "hint": "H"}, "row 2")
    assert caplog.messages == [
        "The field 'context' is not shown to the model (first at row 1).",
        "The field 'hint' is not shown to the model (first at row 2).",
    ]
