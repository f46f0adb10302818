import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.errors import InputError
from mlhpc.utils import variables

KNOWN = {"A": "/a", "A_1": "$A", "EMPTY": ""}


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("$A/x:${A}y:$A_1", "/a/x:/ay:$A"),
        ("/lib:$UNSET", "/lib:"),
        ("$$A $${A} $$$A", "$A ${A} $/a"),
        *((text, text) for text in ("$(A) `A` $a $Ab ${a} ${A:-x} ${A $1 $", "\\n'\"")),
    ],
)
def test_only_names_in_capitals_are_expanded(text, expanded):
    assert variables.expand(text, KNOWN) == expanded


@given(st.text("$A{}_a(/ ", max_size=12))
def test_any_text_can_be_escaped(text):
    assert variables.expand_path(variables.escaped(text), "key", KNOWN) == text


@pytest.mark.parametrize("name", ["UNSET", "EMPTY"])
def test_a_path_names_the_variable_that_it_lacks(name):
    with pytest.raises(InputError, match=rf"data\.stage_dir uses \${name}, which is not set on"):
        variables.expand_path(f"${name}/mlhpc", "data.stage_dir", KNOWN)


def test_a_value_sees_the_environment_and_the_values_before_it():
    assert variables.expand_all({"A": "/new:$A", "B": "$A/b"}, {"A": "/old"}) == {"A": "/new:/old", "B": "/new:/old/b"}


@pytest.mark.parametrize("environment", [{}, {"HOSTNAME": "the-first-node"}])
def test_hostname_is_that_of_this_node(environment):
    assert variables.expand_path("/l/$HOSTNAME", "data.stage_dir", environment) == f"/l/{socket.gethostname()}"
