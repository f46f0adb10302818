import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.utils import text as formats


@pytest.mark.parametrize(
    ("form", "value", "text"),
    [
        (formats.number, 82944, "82,944"),
        (formats.number, 0.123456, "0.1235"),
        (formats.number, 100.0, "100"),
        (formats.duration, 0, "0 s"),
        (formats.duration, 0.25, "250 ms"),
        (formats.duration, 95, "95 s"),
        (formats.duration, 29740, "8.26 h"),
        (formats.size, 999_999, "1 MB"),
        (formats.energy, 1500, "1.5 kJ"),
        (formats.percent, 0.9987, "99.9%"),
        (formats.percent, 0.42, "42%"),
    ],
)
def test_figures_are_rounded_and_get_their_unit(form, value, text):
    assert form(value).replace("\xa0", " ") == text
    assert {form(absent) for absent in (None, float("nan"), "<b>", True, [])} == {formats.ABSENT}


@given(st.floats(-1e300, 1e300))
def test_a_number_keeps_four_digits(value):
    assert float(formats.number(value).replace(",", "")) == pytest.approx(value, rel=5.1e-4, abs=1e-300)
