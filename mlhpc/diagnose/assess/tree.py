"""Walking and drawing the decision tree of tree.yaml."""

import functools
import operator
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from mlhpc.diagnose.assess.figures import Figures

Node = dict[str, Any] | str | None  # a question, the name of a cause, or nothing to report
_COMPARISONS = {">=": operator.ge, "<": operator.lt}


@functools.cache
def load() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_name("tree.yaml").read_text(encoding="utf-8"))


def _walk(node: Node, figures: Figures) -> tuple[str | None, list[str]]:
    """Return the cause, and the questions on the way with their answers."""
    path = []
    while isinstance(node, dict):
        name, sign, limit = node["test"].split()
        holds = _COMPARISONS[sign](figures[name], float(limit))
        path.append(f"{node['ask']} {'yes' if holds else 'no'}")
        node = node.get("then" if holds else "else")
    return node, path


def causes(figures: Figures, measured: Collection[str]) -> list[dict[str, Any]]:
    """Return the causes with the faults first, and otherwise in the order of the time that they cost."""
    found = []
    for branch in load()["branches"]:
        topic = next((topic for topic in branch["topics"] if topic in measured), None)
        name, path = _walk(branch, figures) if topic else (None, [])
        if name is not None:
            cause = load()["causes"][name]
            entry = {"cause": name, "topic": topic, "title": cause["title"], "fault": cause.get("fault", False)}
            texts = {key: cause[key].format_map(figures) for key in ("evidence", "remedy")}
            found.append({**entry, "cost": round(figures[cause["cost"]], 3), **texts, "path": path})
    return sorted(found, key=lambda cause: (not cause["fault"], -cause["cost"]))


def _lines(node: Node, lead: str, indent: str) -> Iterator[str]:
    if isinstance(node, str):
        cause = load()["causes"][node]
        yield f"{lead}{cause['title']} [{node}{', a fault' if cause.get('fault') else ''}]"
    elif node is not None:
        yield lead + node["ask"]
        answers = [(word, node[key]) for word, key in (("yes", "then"), ("no", "else")) if key in node]
        for place, (word, child) in enumerate(answers, 1):
            fork, below = ("└", " ") if place == len(answers) else ("├", "│")
            yield from _lines(child, f"{indent}{fork} {word}: ", f"{indent}{below} ")


def drawing() -> str:
    heads = [(f"{branch['name']} ({' or '.join(branch['topics'])})", branch) for branch in load()["branches"]]
    return "\n".join(line for head, branch in heads for line in (head, *_lines(branch, "  ", "  ")))


if __name__ == "__main__":
    print(drawing())
