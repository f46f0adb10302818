import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.utils import text


@pytest.mark.parametrize(
    ("form", "value", "expected"),
    [
        (text.number, 82944, "82,944"),
        (text.number, 0.123456, "0.1235"),
        (text.number, 100.0, "100"),
        (text.duration, 0, "0 s"),
        (text.duration, 0.25, "250 ms"),
        (text.duration, 95, "95 s"),
        (text.duration, 29740, "8.26 h"),
        (text.byte_size, 999_999, "1 MB"),
        (text.energy, 1500, "1.5 kJ"),
        (text.percent, 0.9987, "99.9%"),
        (text.percent, 0.42, "42%"),
    ],
)
def test_figures_are_rounded_and_get_their_unit(form, value, expected):
    assert form(value) == expected
    assert {form(absent) for absent in (None, float("nan"), "<b>", True, [])} == {text.ABSENT}


@given(st.floats(-1e300, 1e300))
def test_a_number_keeps_four_digits(value):
    assert float(text.number(value).replace(",", "")) == pytest.approx(value, rel=5.1e-4, abs=1e-300)
