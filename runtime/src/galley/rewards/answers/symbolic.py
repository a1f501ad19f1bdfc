"""Compares formulas with math-verify, and guards against what it would misread."""

import re
import string
import threading
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import Any, TypeVar

from galley.rewards.answers.notation import HAN, UPRIGHT

TIME_LIMIT_SECONDS = 5
MAX_CHARACTERS = 1000
# math-verify calls any difference below its precision zero, however small the values are.
PRECISION_DIGITS = 100

# It reads a word as a product of letters, "2 3" and "2(3)" as 5, "12:30" as 0.4 and "10_2" as
# 10. Of "a = b = c" and of "a \approx b" it may keep only the end.
_MISREAD = re.compile(
    rf"[{HAN}:?]|(?<![\\A-Za-z{{])(?=[A-Za-z]*[aeiou])(?!abc)[A-Za-z]{{3,}}|\d +\d|\d_"
    r"|(?<![_\d])\d+\)? ?\(\d+\)|=.*=|\\(?:approx|[lc]?dots|boxed)"
)
# Powers that would take the whole time limit to work out.
_HUGE = re.compile(r"\^\{-?\d{6}|\^\{\d+\^\{\d+\^")
T = TypeVar("T")


def same_formula(given: str, reference: str) -> bool:
    """Returns True if math-verify finds two normalized formulas equal."""
    if not (_is_readable(given) and _is_readable(reference)):
        return False
    both = _tell_cases_apart(given, reference)
    return bool(_within_time_limit(lambda: _verify(*map(_parse, both))))


def approximate(formula: str) -> Fraction | None:
    """Returns the value of a formula to 30 digits, or None if it is not a real number."""

    def evaluate() -> Fraction | None:
        value = _parse(formula).evalf(30)
        is_in_range = value.is_Float and 1e-300 < abs(value) < 1e300
        return Fraction(str(value)) if is_in_range else None

    return _within_time_limit(evaluate) if _is_readable(formula) else None


def _is_readable(formula: str) -> bool:
    return 0 < len(formula) <= MAX_CHARACTERS and not (
        _MISREAD.search(formula) or _HUGE.search(formula)
    )


def _within_time_limit(compute: Callable[[], T]) -> T | None:
    """Returns None for a formula that sympy cannot work out, or not in time."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    # The limit is an alarm signal, which only the main thread may set.
    is_main = threading.current_thread() is threading.main_thread()
    try:
        result: T = timeout(TIME_LIMIT_SECONDS if is_main else None)(compute)()
    except (TimeoutException, Exception):
        return None
    return result


def _verify(given: Any, reference: Any) -> bool:
    from math_verify.grader import sympy_expr_eq
    from sympy import Eq

    if isinstance(given, Eq) and isinstance(reference, Eq):
        return _same_equation(given, reference)
    values = _values_at_a_point(given, reference)
    if values and not _are_close(*values):  # which settles most wrong answers without simplifying
        return False
    digits = PRECISION_DIGITS
    return bool(sympy_expr_eq(reference, given, digits, digits, allow_set_relation_comp=True))


def _same_equation(given: Any, reference: Any) -> bool:
    """Returns True if one equation is a multiple of the other.

    math-verify compares their solutions, and so equates any two that have none.
    """
    from sympy import Rational

    if any(all(map(_verify, sides, reference.args)) for sides in (given.args, given.args[::-1])):
        return True
    first, second = given.lhs - given.rhs, reference.lhs - reference.rhs
    values = _values_at_a_point(first, second)
    if not (second.free_symbols and values and all(values)):
        return False
    factor = Rational(Fraction(str(values[0] / values[1])).limit_denominator(10**6))
    return bool(factor) and _verify(first, factor * second)


@lru_cache(maxsize=4096)
def _parse(formula: str) -> Any:
    from math_verify.parser import parse_latex_cached
    from sympy import Basic, Derivative, E, Expr, I, Integral, Limit, Symbol

    # As fractions, decimals are compared exactly and not after rounding.
    formula = re.sub(
        r"(\d*)\.(\d+)",
        lambda match: rf"{{\frac{{{int(match[1] + match[2])}}}{{{10 ** len(match[2])}}}}}",
        formula.replace(UPRIGHT, "").replace("°", r"^{\circ}").replace("%", r"\%"),
    )
    # The parser takes \gamma for a function, and so reads "\gamma^2 + 1" as 1.
    parsed = parse_latex_cached(formula.replace(r"\gamma", r"\upsilon"))
    if isinstance(parsed, Basic):
        # sympy would do the calculus that the model left undone, and take any dv/dt for 0.
        undone = parsed.atoms(Derivative, Integral, Limit)
        parsed = parsed.xreplace({each: Symbol(str(each)) for each in undone})
    if not isinstance(parsed, Expr):
        return parsed
    constants = {"e": E, "i": I}
    return parsed.xreplace(
        {s: constants[s.name] for s in parsed.free_symbols if str(s) in constants}
    )


def _values_at_a_point(first: Any, second: Any) -> tuple[Any, Any] | None:
    """Evaluates two expressions at arbitrary values of their variables, if that gives numbers."""
    from sympy import Expr, Rational

    if not (isinstance(first, Expr) and isinstance(second, Expr)):
        return None
    variables = sorted(first.free_symbols | second.free_symbols, key=str)
    point = {variable: Rational(37 + 11 * n, 97) for n, variable in enumerate(variables)}
    a, b = (formula.evalf(30, subs=point) for formula in (first, second))
    return (a, b) if a.is_number and b.is_number and a.is_finite and b.is_finite else None


def _are_close(first: Any, second: Any) -> bool:
    return bool(abs(first - second) <= (abs(first) + abs(second)) / 10**20)


def _tell_cases_apart(given: str, reference: str) -> tuple[str, str]:
    """Renames M where m occurs beside it, since math-verify reads every variable in lower case."""
    letter = r"\\(?:begin|end|mathbb)\{\w+\}(?:\{\w+\})?|\\[A-Za-z]+|([A-Za-z])"
    used = [set(re.findall(letter, formula)) for formula in (given, reference)]
    taken = {name.lower() for names in used for name in names} | set("deio")
    clashes = sorted({n for names in used for n in names if n.isupper() and n.lower() in names})
    spare = (name for name in string.ascii_lowercase if name not in taken)
    renamed = dict(zip(clashes, spare, strict=False))
    first, second = (
        re.sub(letter, lambda match: renamed.get(match[1], match[0]), formula)
        for formula in (given, reference)
    )
    return first, second
