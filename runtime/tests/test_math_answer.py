# ruff: noqa: RUF001
"""Which responses `math_answer` pays."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from galley.rewards import math_answer, multiple_choice
from support.scoring import check


def table(text):
    """Each line is a response, the references that it meets, and those that it must not."""
    rows = [[cell.strip() for cell in line.split("│")] for line in text.strip().splitlines()]
    return [
        pytest.param(
            response.replace("↵", "\n"),
            *([each.strip() for each in cell.split("¦") if each.strip()] for cell in cells),
            id=response[:50],
        )
        for response, *cells in rows
    ]


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    table(r"""
    The missing number: $\boxed{7} + 1 = 8$ │ 7 │ 8
    - \boxed{7} │ 7 │ -7
    The answer is $-\boxed{7}$. │ -7 │ 7
    x = -\boxed{7} │ -7 │ 7
    $\sqrt{\boxed{7}}$ │ \sqrt{7} │ 7
    $\frac{\boxed{7}}{9}$ │ 7/9 │ 7 ¦ 9
    $\frac{9}{\boxed{7}}$ │ 9/7 │ 7 ¦ 9
    2x + \boxed{7} │ 2x+7 │ 7
    The area is $\boxed{7}\pi$. │ 7\pi │ 7
    $\boxed{7} + 2$ │ │ 7 ¦ 9
    Square it.↵Answer: 3\sqrt{11} │ 3\sqrt{11} ¦ \sqrt{99} │ 3 ¦ 11
    Answer: 9\pi │ 9\pi │ 9
    Answer: 2+7i │ 7i + 2 │ 2 ¦ 7
    Answer: (4, -1) │ (4,-1) │ (-1,4) ¦ 4 ¦ -1
    **Final Answer:** 41↵↵I checked it 2 times. │ 41 │ 2
    ### Answer↵↵$$41$$ │ 41 │ 4
    Answer:↵\[↵\frac{1}{2}↵\] │ 0.5 │ 1 ¦ 2
    Answer: 23 + 45 = 68 │ 68 │ 23 ¦ 45
    Answer: She has 5 apples. │ 5 │ 6
    Answer: First, 3*4 = 12. Then 12 + 5 = 17. │ 17 │ 12
    The answer is **12**, since 3 boxes hold 4 each. │ 12 │ 3 ¦ 4
    The answer is 12 because 12 - 5 = 7. │ 12 │ 7
    The answer is 12, not 13. │ 12 │ 13
    The answer is 12 apples in 3 boxes. │ 12 │ 3
    The final answer is $12$. I hope it is correct. │ 12 │ 1
    The answer is approximately 3.14. │ 3.14 │ 3 ¦ \pi
    <answer>12</answer> That took 3 steps. │ 12 │ 3
    \boxed{12}↵↵This answer is correct, as 12 + 1 = 13. │ 12 │ 13
    \boxed{12}↵↵Let me check: 12 * 2 = 24. Good. │ 12 │ 24
    \boxed{12}. A common wrong answer is 13. │ 12 │ 13
    The first part is \boxed{3}, and so the total is \boxed{12}. │ 12 │ 3
    2 * 3 = $6 and the answer is 9↵#### 7 │ #### 7 │ 9
    #### Step 1↵We get 12. │ 12 │ 1
    #### 2\pi │ 2\pi │ 2
    $\boxed 7$ │ 7 │ 8
    The answer is 7! │ 7 │ 5040
    The answer is not 8 but 7. │ 7 │ 8
    {"answer": "7", "steps": 2} │ 7 │ 2
    \boxed{3} \times 10^{8} │ 3e8 │ 3
    $7! \times 2! = \boxed{10,\!080}$ │ 10080 │ 2
    So $2x = 14$, or $x = \boxed{7}$. │ 7 │ 14
    \boxed{7}↵We check our answer: $7 \cdot 2 = 14$. │ 7 │ 14
    ✅ **Answer: 7** 🎉 │ 7 │ 8
    \boxed{\textbf{(C)}\ 7} │ 7 │ 8
    \boxed{\color{blue}{7}} │ 7 │ 8
    Answer: negative 7 │ -7 │ 7
    Answer: 4 : 1 │ 4:1 │ 4:4
    Answer: 4 : 4 │ │ 4:1
    Answer:↵1. 7↵2. 9 │ │ 1 ¦ 7
    答案是零下7度 │ -7 │ 7
    【答案】7 │ 7 │ 8
    所以答案是27。 │ 27 │ 28
    答案：２７ │ 27 │ 2
    答：小明还剩27个苹果。 │ 27 │ 7
    最终答案为 $\frac{2}{7}$。 │ 2/7 │ 2 ¦ 7
    一共 $\boxed{27个}$ │ 27 │ 28
    <think>It is 5.</think>It is 6. │ 6 │ 5
    It may be 5.</think>It is 6. │ 6 │ 5
    <think>It is \boxed{5}. │ │ 5
    """),
)
def test_a_marked_answer_is_read_whole(response, right, wrong):
    check(math_answer, response, right, wrong)


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    table(r"""
    68 │ 68 │ 6
    23 + 45 = 68 │ 68 │ 23 ¦ 45 ¦ 78
    The sum is 68. │ 68 │ 69
    The sum of 23 and 45 is 68. I hope this helps! │ 68 │ 23 ¦ 45
    23 plus 45 equals 68. I added the two numbers. │ 68 │ 2 ¦ 45
    To find the sum, add the numbers: 23 + 45 = 68. │ 68 │ 45
    23 + 45 is equal to 68 │ 68 │ 45
    23 + 45 is calculated as 68. │ 68 │ 45
    You add 23 and 45, resulting in 68. │ 68 │ 45
    68 is the sum of 23 and 45. │ 68 │ 45
    So she pays $1,200. │ It is 3*400 = <<3*400=1200>>1200. #### 1,200 │ 200 ¦ 400
    It costs $5 a day, so she pays $35 for 7 days. │ 35 │ 5 ¦ 7
    She has 14 apples left after 3 days. │ 14 │ 3
    The number who did not pass is 12. │ 12 │ 1
    Thus $x = \frac{3}{4}$. │ 0.75 │ 3 ¦ 4
    The area is 16π. │ 16\pi │ 16
    Mary ate 5 apples. │ 5 │ 4
    He rode 60 miles - 35 miles = 25 miles between 2 stops. │ 25 │ 60 ¦ 35 ¦ 2
    3 + 4 = **7** │ 7 │ 4
    So it is $n$. │ n │ m
    答：3天一共看了7页。 │ 7 │ 3
    答：三个班一共种了**84**棵。 │ 84 │ 3
    So he saves 50 - 15 = $35 a week. │ 35 │ 50
    That makes 30 + 4 = <<30+4=34>>34 cups and plates. │ 34 │ 30
    Then 20 - 6 = 14 guests did not come. │ 14 │ 6
    She cuts her order by 16 cups. │ 16 │ 1
    So we multiply by 7. │ │ 7
    结果是负7 │ -7 │ 7
    1. Add the numbers │ │ 1
    The total is twenty-one. │ 21 │ 20 ¦ 1
    一共有27个苹果。 │ 27 │ 1
    3天后，他还剩二十七本书。 │ 27 │ 3
    这是一个难题。 │ │ 1
    Step 5 │ │ 5
    I tried 68 and gave up. │ │ 68
    It is less than 68. │ │ 68
    Is it 68? │ │ 68
    What is 23 + 45? │ │ 68 ¦ 45
    First, 3 * 4 = 12. Then we need to │ │ 12
    Yes, it is even. │ yes ¦ true │ no
    """),
)
def test_without_a_mark_the_last_sentence_concludes(response, right, wrong):
    check(math_answer, response, right, wrong)


@pytest.mark.parametrize(
    "response",
    [
        line.strip().replace("↵", "\n")
        for line in r"""
        \boxed{7} or \boxed{9}
        \boxed{7}, \boxed{9}
        $\boxed{7}$↵$\boxed{9}$
        \boxed{7} and \boxed{9}
        1. \boxed{7}↵2. \boxed{9}
        It could be \boxed{7}. It could also be \boxed{9}.
        \boxed{7, 9}
        \boxed{7 \text{ or } 9}
        \boxed{7 9}
        \boxed{7 \pm 2}
        \boxed{7} or 9
        7 or \boxed{9}
        \boxed{7}, but it might be 9.
        \boxed{7}. Or maybe 9.
        \boxed{7}或\boxed{9}
        Answer: 7 or 9
        Answer: 7 (or 9)
        Answer: 7, 8, 9
        Answer: 7-9
        Answer: 7 to 9
        Answer: 7 or nine
        Answer: 7↵Answer: 9
        Answer: 7 if it is odd, otherwise 9
        Answer: 7 or more
        Answer: 7↵8↵9
        Answer: 7. 9 is also possible.
        Answer: 7 or in some cases 9
        Answer: 7 out of 9
        Answer: anything but 7
        Answer: √7
        The answer is a multiple of 7.
        Option 1: \boxed{7}↵Option 2: \boxed{9}
        x = 7 or x = \boxed{9}
        \boxed{7}万
        答案不可能是7
        答案至少是7。
        答案是7的倍数。
        答案要么是7，要么是9。
        不是7就是9。
        \boxed{7} apples or 9 pears
        Answer: 7, unless it is 9
        Answer: 7 for odd n, 9 for even n
        Answer: 7 cats and nine dogs
        The answer is 7, although 9 is possible too.
        \boxed{7}. Counting both end posts of the long fence too, the answer could be \boxed{9}.
        Answer: at least 7
        Answer: x > 7
        Answer: x \neq 7
        The answer is 7 or the answer is 9.
        The answer is either 7 or 9.
        The answer is between 7 and 9.
        It is 7, or maybe it is 9.
        It is 7. Or 9.
        7 8 9
        7↵8↵9
        答案是7或9
        答案是7，也可能是9。
        The answer is not 7.
        The answer is not \boxed{7}.
        I don't think the answer is 7.
        It isn't 7.
        7 is not the answer.
        \boxed{7} is wrong.
        The answer is 7, which is incorrect.
        \boxed{7}. I made a mistake.
        \boxed{7}↵Answer: I cannot tell.
        答案不是7
        If the answer is 7, we are done.
        It is 7. \boxed{}
        It is 7. \boxed{7
        \boxed{3 + 4}
        \boxed{3^2}
        \boxed{\sqrt{49}}
        \boxed{3(4)}
        \boxed{2x + 1 = 7}
        \boxed{9 = 7}
        \boxed{7x}
        \boxed{7!}
        Answer: 7 squared
        Answer: 7 million
        Answer: 7 and a half
        Answer: 7 hours 9 minutes
        答案是7万
        答案是7的平方
        """.strip().splitlines()
    ]
    + [""],
)
def test_hedges_denials_and_undone_work_earn_nothing(response):
    check(math_answer, response, [], ["7", "9"])


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    table(r"""
    I get \boxed{3}. No wait, I misread it: \boxed{5} │ 5 │ 3
    \boxed{3}. No wait, it is 5. │ 5 │ 3
    The answer is 3, no wait, 5. │ 5 │ 3
    \boxed{3}. But the correct result is 5. │ 5 │ 3
    \boxed{3}↵Hmm, I dropped a term. The answer is 5. │ 5 │ 3
    Answer: 3↵That forgets the carry.↵Answer: 5 │ 5 │ 3
    \boxed{3}↵Wait, I forgot the tip. Adding it gives 5. │ 5 │ 3
    \boxed{3}↵Hmm, that is wrong. It should be 5. │ 5 │ 3
    答案是3。重新计算后，结果为5。 │ 5 │ 3
    \boxed{5}↵Wait, did I slip? No, it is right. │ 5 │ 3
    It is \boxed{5}, not \boxed{3}. │ 5 │ 3
    It is \boxed{5} (rather than \boxed{3}). │ 5 │ 3
    \boxed{5}↵A common mistake is to answer \boxed{3}. │ 5 │ 3
    \boxed{5}↵If there were no tip, we would get \boxed{3}. │ 5 │ 3
    One part is \boxed{3}. If we add the other, we get \boxed{5}. │ 5 │ 3
    It is \boxed{5}. No, it is not \boxed{5}. │ │ 5
    答案是3。不对，应该是5。 │ 5 │ 3
    It is \boxed{5}. Once more, \boxed{5}. │ 5 │ 3
    \boxed{0.5} or \boxed{\frac12} │ 1/2 │ 5
    \boxed{120} minutes, or 2 hours. │ 120 │ 2
    \boxed{\frac13}, or about 0.33. │ 1/3 │ 0.33
    I will use \boxed{}. The answer is 5. │ 5 │ 3
    """),
)
def test_a_correction_replaces_the_answer(response, right, wrong):
    check(math_answer, response, right, wrong)


SAME_VALUES = r"""
    12500 ¦ 12,500 ¦ 12\,500 ¦ 12{,}500 ¦ 12,\!500 ¦ 12 500 ¦ 12'500 ¦ １２，５００ ¦ 12500.00 ¦ 1.25e4 ¦ 1.25E+04 ¦ 1.25万 ¦ 一万二千五百 ¦ 1万2500 ¦ 12.5 thousand ¦ \$12,500
    512
    0 ¦ 0.0 ¦ -0 ¦ zero ¦ 零
    1 000 ¦ 10^3 ¦ 10^{3} ¦ one thousand ¦ 一千
    1e5 ¦ 100000 ¦ 1,00,000 ¦ 十万 ¦ 1 \times 10^5 ¦ 10⁵
    1e-05 ¦ 0.00001 ¦ 10^{-5} ¦ \frac{1}{100000} ¦ 1×10⁻⁵ ¦ 1*10**-5 ¦ 1 x 10^(-5)
    2e-05 ¦ 2 \cdot 10^{-5}
    1.6e-19 ¦ 16\times10^{-20} ¦ 1.6 \times 10^{-19} \mathrm{~J}
    1.7e-19
    1e400 ¦ 10^{400}
    123456789012345678901 ¦ 123,456,789,012,345,678,901
    123456789012345678902
    2.5 ¦ 5/2 ¦ \dfrac52 ¦ 2\frac{1}{2} ¦ 2 1/2 ¦ 2½ ¦ 2{,}5 ¦ 二点五 ¦ 二又二分之一 ¦ two and a half
    -2.5 ¦ −2.5 ¦ -2\frac12 ¦ \frac{-5}{2} ¦ - \frac { 5 } { 2 } ¦ 负二点五
    21/2
    1/3 ¦ 0.\overline{3} ¦ 三分之一 ¦ one third ¦ 0.333333
    0.33
    0.25 ¦ .25 ¦ 25\% ¦ 25 percent ¦ 百分之二十五
    1234567.5 ¦ 1.234.567,5 ¦ 1 234 567.5
    350000000 ¦ 3亿5000万 ¦ 3.5亿 ¦ 350 million ¦ 三亿五千万
    105 ¦ 一百零五 ¦ one hundred and five
    150 ¦ 一百五
"""  # noqa: E501
VALUES = [[each.strip() for each in line.split("¦")] for line in SAME_VALUES.strip().splitlines()]


@pytest.mark.parametrize("spellings", VALUES, ids=lambda spellings: spellings[0])
def test_a_number_equals_its_own_value_alone(spellings):
    others = [group[0] for group in VALUES if group is not spellings]
    for spelling in spellings:
        check(math_answer, f"\\boxed{{{spelling}}}", spellings, others)
        check(math_answer, f"Answer: {spelling}", spellings[:1], others[:3])


def test_random_numbers_are_compared_exactly_at_every_magnitude():
    draw = random.Random(0)
    for _ in range(40):
        digits, power = draw.randrange(1, 10 ** draw.randrange(1, 12)), draw.randrange(-60, 60)
        value, next_value = (Decimal(f"{each}e{power}") for each in (digits, digits + 1))
        wrong = [f"{next_value:e}", f"{-value:e}", f"{value * 10:f}", "0"]
        for written in (f"{value:,f}", f"{digits} \\times 10^{{{power}}}"):
            check(math_answer, f"So it is ${written}$.", [f"{value:e}", value], wrong)


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    table(r"""
    \boxed{5\text{ cm}} │ 5 ¦ 5 cm ¦ 5 centimeters ¦ 5厘米 ¦ 5 (cm) │ 5 km ¦ 5\text{ m} ¦ 5 cm^2
    Answer: 5 m │ 5 ¦ 5 meters │ 5 cm
    \boxed{5} │ 5 (bottle caps) ¦ 5^\circ ¦ \$5 ¦ 5 \mbox{ inches}^2 ¦ 5\% │ 5m ¦ 5 m ¦ 5 xy ¦ 5i
    \boxed{5 \text{ square meters}} │ 5\mathrm{~m}^2 ¦ 5平方米 │ 5米
    Answer: 60 km/h │ 60 ¦ 60 kilometers per hour │ 60 km
    \boxed{5\,\mu\text{m}} │ 5 ¦ 5 μm │ 5 nm
    Answer: 16 quarters │ 16 │ 4
    Answer: three quarters │ 0.75 │ 3
    Answer: 5千米 │ 5 │ 5000
    Answer: 25% │ 25 ¦ 0.25 ¦ 1/4 │ 2.5 ¦ 2500
    Answer: 10% increase │ 10% ¦ 10% gain │ 10% decrease
    Answer: 0.5% │ 0.005 │ 0.5
    \boxed{36\sqrt{7}} │ 36\sqrt{7}cm^{3} │ 36
    \boxed{52_8} │ 52_{8} │ 52_9
    Answer: 6:25 │ 6:25 │ 12:50
    \boxed{3.141593} │ \pi │ 3.14159 ¦ 3.141592
    \boxed{0.3333334} │ │ 1/3
    """),
)
def test_units_percentages_and_rounding(response, right, wrong):
    check(math_answer, response, right, wrong)


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    table(r"""
    \boxed{\sqrt{8}} │ 2\sqrt{2} │ 2\sqrt{3}
    \boxed{1 + x} │ $x+1$ ¦ y = x + 1 │ x - 1
    \boxed{0.5x} │ \frac{x}{2} │ 0.5000001x
    \boxed{1024} │ 2^{10} │ 2^{11}
    \boxed{2^{-99}} │ \frac{1}{2^{99}} │ \frac{1}{2^{98}} ¦ 0
    \boxed{10^{-30}\pi} │ \frac{\pi}{10^{30}} │ 10^{-31}\pi
    \boxed{2^{200}+1} │ 1+4^{100} │ 2^{200}
    \boxed{\frac{M}{m}} │ M/m │ \frac{m}{M}
    \boxed{\frac12 + \frac13} │ │ \frac56
    \boxed{x = 5} │ 5 ¦ x=5.0 │ y = 5
    \boxed{\sqrt2 \approx 1.41} │ \sqrt{2} ¦ 1.41 │ 1.4
    \boxed{10/2 \approx 6} │ │ 5
    \boxed{y = 2x + 1} │ 2x - y + 1 = 0 │ y = 2x - 1
    \boxed{\frac{x^2}{4} + y^2 = 1} │ x^2 + 4y^2 = 4 │ x^2 + 4y^2 = 1
    \boxed{\ln e^{2} = 3} │ │ \ln e^{4} = 3
    \boxed{0.981} │ \sin(78.95^\circ) \approx 0.981 ¦ The side is 0.981. │ 2x + 1 = 0.981
    \boxed{-2, 1} │ 1,-2 ¦ \{1, -2\} ¦ x = 1 or x = -2 │ 1 ¦ 1, 2 ¦ 1; -2 ¦ x = 1, y = -2
    x = \boxed{1} or x = \boxed{-2} │ -2, 1 │ -2
    The least is \boxed{1}, while the greatest is \boxed{5}. │ 1, 5 │ 1, 6
    \boxed{1 \pm \sqrt{2}} │ 1 - \sqrt2, 1 + \sqrt2 │ 1 + \sqrt2
    \boxed{[0, 100)} │ \left[0,100\right) ¦ 0 \le x < 100 │ (0,100) ¦ [0,100] ¦ 100
    \boxed{x \geq 2} │ 2 \le x ¦ [2, \infty) │ x > 2
    \boxed{x < 1 \text{ or } x > 2} │ x > 2 或 x < 1 │ x < 1 and x > 2
    \boxed{(1e-9, 2)} │ (10^{-9}, 2) │ (2e-9, 2)
    \boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}} │ \begin{pmatrix}1/2\\2\end{pmatrix} │ 2
    \boxed{\text{East}} │ east │ seat
    The answer is Harry. │ harry │ Larry
    Answer: C │ \text{(C)} ¦ C. 1 - i │ B ¦ B. 1 - i
    Answer: C. 1 + i │ │ C. 1 - i
    \boxed{\gamma^2 + 1} │ 1 + \gamma^2 │ \gamma^8 + 1
    Answer: C, 12 │ │ C
    \boxed{bv + m\frac{dv}{dt}} │ m\frac{dv}{dt} + bv │ k\frac{dv}{dt} + bv ¦ bv
    \boxed{\frac{d}{dx} x^2} │ │ 2x
    \boxed{A, C} │ AC │ A ¦ ACD
    """),
)
def test_formulas_lists_and_words(response, right, wrong):
    check(math_answer, response, right, wrong)


@pytest.mark.parametrize(
    ("question", "response", "answer", "expected"),
    [
        ("Factor $x^2 - 1$.", r"\boxed{x^2-1}", "(x-1)(x+1)", 0),
        ("Factor $x^2 - 1$.", r"\boxed{(x+1)(x-1)}", "(x-1)(x+1)", 1),
        ("Expand (x+1)^2", "Answer: (x+1)^2", "x^2+2x+1", 0),
        ("What is 136 / 2?", r"\boxed{\frac{136}{2}}", "68", 0),
        ("What is 23 + 45?", r"\boxed{\frac{136}{2}}", "68", 1),
        ("Tom has 5 apples. He eats none. How many are left?", "Tom has 5 apples.", "5", 0),
        ("Ann reads for 3 days. How many pages?", "In 3 days Ann read 36 pages.", "36", 1),
        ("一共是多少万元？", "一共是14万元。", "14", 1),
        ("一共是多少元？", "一共是14万元。", "14", 0),
    ],
)
def test_the_question_is_not_its_own_answer(question, response, answer, expected):
    assert math_answer(response, {"question": question, "answer": answer}) == expected


def test_math_answer_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(math_answer, r"\boxed{\sqrt8}", {"answer": r"2\sqrt2"}).result() == 1


@pytest.mark.parametrize(
    "filler", ["(1 + ", "9", "$", "{", "Answer: ", r"\boxed{1} ", "is 1, ", "A "]
)
def test_a_runaway_response_is_scored(filler):
    assert math_answer(filler * 20_000 + "\nSo, in the end, \\boxed{7}", {"answer": 7}) == 1
    assert math_answer(filler * 20_000, {"answer": 7}) == 0
    assert multiple_choice(filler * 20_000, {"answer": "B"}) == 0


@pytest.mark.parametrize(
    "boxed",
    [
        "The spread of the estimate around the mean of the whole sample 2 s^2 = 8",
        "9^{9^{9^{9^9}}}",
        r"\frac{1}{9^{999999999}}",
    ],
)
def test_a_costly_formula_is_judged_at_once(boxed):
    math_answer(r"\boxed{1 + x}", {"answer": "x + 1"})  # which imports math-verify
    started = time.process_time()
    check(math_answer, f"\\boxed{{{boxed}}}", [], ["x + 1", "0.5"])
    assert time.process_time() - started < 2
