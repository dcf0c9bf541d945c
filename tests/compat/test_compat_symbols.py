"""Private names behind symbolic sizes still do what the library needs."""

from tritonops._compat.symbols import Symbols, example_of, expression_of
from tritonops._core import symbolic


def test_a_branch_on_a_size_is_seen_and_a_question_about_it_is_not():
    symbols = Symbols()
    n = symbols.new(example=1, least=1, most=100)
    assert symbolic.known(n <= 100) and not symbolic.known(n == 1) and example_of(3 * n) == 3
    assert symbolic.common_factor(8, 12 * n) == 4 and symbols.conditions() == []
    assert n < 50 and symbols.conditions() == [expression_of(n) < 50]
