"""Config and JSON files past their limits are refused quickly, in little memory."""

import resource
import subprocess
import sys

import pytest

from mlhpc.core.config import yaml_text
from mlhpc.errors import InputError
from mlhpc.utils import files

ALIASES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
REFUSING = """if True:
    import sys, pathlib
    from mlhpc.cli.main import main
    sys.exit([main(["train", "oc20", "--config", file]) for file in sys.argv[1:]] != [2] * len(sys.argv[1:]))
"""


def test_config_files_past_the_limits_are_refused_under_caps_on_memory_and_time(tmp_path):
    contents = {
        "aliases": ALIASES,
        "merges": "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60)),
        "long-text": f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 10_000}]",
        "itself": "a: &a [*a]",
        "deep": "a: " + "[" * 100_000,
        "dots": "? " + "a." * 100_000 + "a\n: 1",
        "list": "profile.ranks: " + "1 " * 100_000,
        **{f"tree{n}": f"defaults: [tree{n + 1}@a, tree{n + 1}@b]" for n in range(40)},
        "tree40": "seed: 1",
    }
    for name, text in contents.items():
        (tmp_path / f"{name}.yaml").write_text(text)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    tried = ["/dev/zero", *(tmp_path / f"{name}.yaml" for name in list(contents)[:8])]
    done = subprocess.run([sys.executable, "-c", REFUSING, *tried], capture_output=True, text=True, preexec_fn=cap)
    assert done.returncode == 0 and done.stderr.count("\n") == len(tried), done.stderr


def test_ordinary_aliases_work(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &common {x: !!float 1e-3}\nb: {<<: *common, y: 2}")
    assert yaml_text.read_mapping(tmp_path / "a.yaml")["b"] == {"x": "1e-3", "y": "2"}


def test_json_files_past_the_limits_are_refused_unparsed(tmp_path):
    (tmp_path / "many.json").write_text('{"a": [' + "[]," * 3_000_000 + "0]}")
    with (tmp_path / "large.json").open("w") as stream:
        stream.truncate(10**10)
    for name in ("many.json", "large.json"):
        with pytest.raises(InputError, match="the limit for a JSON file is 100 MB and 5,000,000 values"):
            files.read_json(tmp_path / name)
