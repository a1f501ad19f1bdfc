# ruff: noqa: RUF001
"""Which choices `multiple_choice` reads in a response and in a reference."""

import pytest

from galley.rewards import multiple_choice
from galley.rewards.text import reference_letter
from support.scoring import check

CITIES = ["Rome", "Paris", "Oslo", "New York"]


@pytest.mark.parametrize(
    ("response", "letters"),
    [
        (response.strip().replace("↵", "\n"), letters.strip())
        for line in r"""
        B │ B
        (B) Paris │ B
        B. Paris↵↵It lies on the Seine. │ B
        **B** │ B
        b │ B
        Paris │ B
        The tower stands there.↵↵B │ B
        A tower stands there, so the answer is **B**. │ B
        The answer is B. Option A lies in Italy. │ B
        The answer is B, not A or C. │ B
        The answer is B because A is in Italy. │ B
        The answer is B. The answer is not A. │ B
        The answer is option (b). │ B
        The answer is Paris. │ B
        The correct answer is:↵↵**B. Paris** │ B
        The correct answer is B: Paris │ B
        \boxed{B}↵↵Choice D is too far. │ B
        \boxed{\textbf{(B)}\ \text{Paris}} │ B
        \boxed{\mathrm{B}} │ B
        <answer>B</answer> │ B
        #### B │ B
        The best option is B. │ B
        I would choose B. │ B
        That makes 12.↵Answer B │ B
        That makes 12.↵Option B │ B
        {"answer": "B"} │ B
        The answer is not A but B. │ B
        The answer is most likely B. │ B
        The answer is B) I and II only │ B
        Answer: B↵↵A. too small↵C. too big │ B
        The answer is A. Wait, it's B. │ B
        Answer: A-D │
        Answer: A↵B↵C │
        Option A is wrong. Option B is correct. │ B
        That matches option B. │ B
        So it must be B. │ B
        Answer: A↵That is off.↵Answer: B │ B
        The answer is A. No: \boxed{B} │ B
        The answer is A. Actually, B is correct. │ B
        Answer: A because it is old │ A
        答案：Ｂ │ B
        答案是B。选项A不对。 │ B
        故选：B． │ B
        故选B，A、C均错误。 │ B
        答案是A。不对，应该选B。 │ B
        Answer: 'B' │ B
        The answer is B (A and C are too small). │ B
        The answer is B. Without the river the answer would be A. │ B
        The answer is B. Many people think the answer is A. │ B
        The answer is \boxed{B}, not \boxed{A}. │ B
        \boxed{A}↵On reflection, B is correct. │ B
        Answer: D) A, B and C together │ D
        Answer: A as well as C │ AC
        Answer: A and C are wrong │
        Answer: A. B is also possible. │
        Answer: A, unless it's B │
        Answer: A if it is old, B otherwise │
        Answer: A or Paris │
        Answer: A French city │
        答案是A或者B │
        A错误，B正确。 │ B
        正确选项是（B） │ B
        Answer: A, C │ AC
        The answers are A and C. │ AC
        答案：A、C │ AC
        \boxed{CA} │ AC
        Answer: A, B, C, D │ ABCD
        A is correct. B is correct. │ AB
        \boxed{A} \boxed{B} │ AB
        A tower stands there. │
        The answer is A tower. │
        Answer: I cannot tell. │
        The answer is A or B │
        The answer is A/B │
        The answer is (A), or maybe (B). │
        The answer is A. Or B. │
        The answer is A, but it could be B. │
        \boxed{A} or \boxed{B} │
        \boxed{A} or B │
        A or \boxed{B} │
        A or B is correct. │
        答案是A或B │
        The answer is not B. │
        I don't think the answer is B. │
        B is not the answer. │
        Option B is wrong. │
        Is the answer B? │
        不选B │
        A. Rome↵B. Paris↵C. Oslo │
        Answer: A. Rome B. Paris C. Oslo │
        Answer:↵A) Rome↵B) Paris │
        Answer: (A) Paris │
        Answer: A. Paris │
        Paris or Rome │
        \boxed{} │
        <think>The answer is B │
        """.strip().splitlines()
        for response, letters in [line.split("│")]
    ],
)
def test_multiple_choice_reads_the_final_choice(response, letters):
    references = {"A", "B", "C", "D", "AB", "AC", "ABCD"}
    check(
        multiple_choice,
        response,
        [letters] * bool(letters),
        [*references - {letters}],
        choices=CITIES,
    )


def test_the_pronoun_is_not_option_i():
    responses = ("Answer: I cannot tell.", "Answer: I'm unsure", "Answer: I", "The answer is (I).")
    assert [multiple_choice(each, {"answer": "I"}) for each in responses] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("answer", "letters"),
    [
        *((answer, "B") for answer in ("B", "b", "(B)", "B.", "Ｂ", 1, "1", 1.0, ["B"])),
        *((answer, "B") for answer in ("Paris", "paris", "B. Paris", r"So \boxed{B}.")),
        *((answer, "AC") for answer in ("AC", "A C", "C, A", "a,c", ["A", "C"], [0, 2])),
    ],
)
def test_a_choice_reference_is_a_letter_an_index_or_an_option(answer, letters):
    assert reference_letter({"answer": answer, "choices": CITIES}) == letters
