"""The JSON fields of the record are checked where the manual's commands run, in tests/docs."""

import json

from tests.interface import surface


def test_no_released_command_flag_key_or_python_name_is_gone_and_new_ones_are_recorded():
    recorded, present = set(surface.NAMES.read_text().splitlines()), surface.names()
    assert sorted(recorded - present) == [], "users' scripts rely on these: keep them in the code and the manual"
    assert sorted(present - recorded) == [], "run `python -m tests.interface.update`"


def test_the_manual_shows_every_recorded_field():
    record = json.loads(surface.FIELDS.read_text())
    assert [(kind, path) for kind, paths in record.items() for path in paths if not surface.shown(path)] == []


def test_a_renamed_field_is_missed_but_not_one_under_a_null():
    document = {"results": [{"folder": "a", "usage": {"joules": 1}}, {"folder": "b", "usage": None}], "errors": []}
    assert not any(surface.lacks(document, path) for path in [*surface.fields(document), "errors[].code"])
    assert all(surface.lacks(document, path) for path in ("result", "results[].path", "results[].usage.energy"))
