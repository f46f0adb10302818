import dataclasses
import json
import random
import shutil
import zipfile
from pathlib import Path

import pytest

from mlhpc.core.config import registry
from mlhpc.errors import InputError
from mlhpc.report.leaderboard import boards, site
from mlhpc.submission.reading.run import rules_of
from tests.report.conftest import PHONE, texts
from tests.submission import conftest as fixtures
from tests.support.bundles import write_bundle, write_run
from tests.support.commands import REPOSITORY, shared
from tests.support.logs import snapshot, system, write_launch, write_runs, write_tree

cli = fixtures.cli
MARKUP = "<img src=x onerror=alert(1)></script>\"'><b>{{ 7 * 7 }}"
GENERATED = "the data is generated"


def build(tmp_path, *paths):
    return site.build(paths or [tmp_path / "bundles"], tmp_path / "site", "Ours")


def together(built):
    return sorted(sorted(row["title"] for row in board["rows"]) for board in built["boards"])


def shown(scope):
    """Of each visible row, the rank and the title."""
    ranks, titles = (scope.locator(f"tr.row:visible {cell}").all_inner_texts() for cell in (".rank", ".entry a"))
    return list(zip(ranks, titles, strict=True))


def test_ranks_count_the_better_results():
    dice = random.Random(8)
    for _ in range(200):
        costs = [dice.choice([None, -1.5, 0, 1, 2, 3]) for _ in range(dice.randrange(8))]
        known = [cost for cost in costs if cost is not None]
        assert boards.ranks(costs) == [None if c is None else 1 + sum(other < c for other in known) for c in costs]


def test_unlike_results_never_share_a_board(tmp_path):
    recipe = {"train": 128, "validation": 32, "seed": 0, "side": 32}
    official = {"reasons": ["caches were not flushed"], "train_samples": 524288, "eval_samples": 65536}
    own = {"reasons": ["128 training samples, not 524,288"]}
    runs = {
        "alike 1": {},
        "alike 2": {"reasons": [GENERATED, "caches were not flushed", "hparams.conv_size is not the reference's 32"]},
        "official": official,
        "official size": {**official, "reasons": [GENERATED]},
        "other shape": {**official, "reasons": ["samples have the shape (2,), not (3,)"]},
        "other seed": {"data": {"generate": {**recipe, "seed": 1}}},
        "other side": {"data": {"generate": {**recipe, "side": 16}}},
        "fewer samples": {"train_samples": 64},
        "lost recipe 1": {"data": {"dir": "/absent/1"}},
        "lost recipe 2": {"data": {"dir": "/absent/2"}},
        "other target": {"target": 0.1, "status": "aborted"},
        "warm": {"reasons": [GENERATED, "it starts from given weights"]},
        "own 1": {**own, "data": {"dir": "/home/a"}},
        "own 2": {**own, "data": {"dir": "/home/b"}},
    }
    for seed, (title, run) in enumerate(runs.items()):
        write_bundle(tmp_path, title, {"seed": seed, **run})
    write_bundle(tmp_path, "own 3", own, dataset="large cubes")
    write_bundle(tmp_path, "system", {}, kind="system")
    write_bundle(tmp_path, "deepcam", {"benchmark": "deepcam"}, metric="IoU")
    unnamed = system(system_name="")
    for name, metric, count, logged in [
        ("tts", "tts", 5, {}),
        ("weak", "throughput", 5, {}),
        ("few", "tts", 2, {}),
        ("open", "tts", 5, {"submission_division": "open"}),
        ("trial", "tts", 5, {"reasons": ["max_steps can cut an epoch short"]}),
        ("older", "tts", 5, {}),
    ]:
        write_launch(tmp_path / name, metric, count, unnamed, start=len(name), submission_platform=None, **logged)
        shutil.move(tmp_path / name, tmp_path / "bundles")
    plan = tmp_path / "bundles" / "older" / "launch.json"
    plan.write_text(plan.read_text().replace("3.0.0", "2.0.0"))
    built = build(tmp_path)
    assert not built["left_out"] and len(built["entries"]) == len(runs) + 9
    assert [titles for titles in together(built) if len(titles) > 1] == [["alike 1", "alike 2"], ["own 1", "own 2"]]


def test_a_broken_entry_is_named_and_the_rest_are_listed(cli, tmp_path):
    roots = {name: write_bundle(tmp_path, name, {}) for name in ("good", "cut", "newer", "bare", "link", "up", "gone")}

    def edit(name, change):
        file = roots[name] / "bundle.json"
        document = json.loads(file.read_text())
        change(document)
        file.write_text(json.dumps(document))

    (roots["cut"] / "bundle.json").write_text('{"format": 1, "meta')
    edit("newer", lambda document: document.update(format=2))
    edit("bare", lambda document: document["metadata"].pop("licence"))
    edit("good", lambda document: document["results"][0]["outcome"].update(quality=0.001))
    (tmp_path / "private.md").write_text("Not for the site.")
    edit("up", lambda document: document["metadata"].update(write_up="../../private.md"))
    (roots["link"] / "README.md").unlink()
    (roots["link"] / "README.md").symlink_to(tmp_path / "private.md")
    shutil.rmtree(roots["gone"] / "results")
    shutil.copytree(roots["good"], tmp_path / "bundles" / "twin")
    (write_launch(tmp_path / "bundles" / "plan", "tts") / "launch.json").write_text("[")
    write_runs(tmp_path / "bundles" / "logs")
    (tmp_path / "bundles" / "loop").symlink_to(tmp_path / "bundles")

    built = cli("leaderboard", tmp_path / "bundles", roots["good"], "--out", tmp_path / "site", "--json").json
    reasons = {fault["source"].rpartition("/")[2].rpartition("-")[2]: fault["reason"] for fault in built["left_out"]}
    expected = {"cut": "not JSON", "newer": "upgrade", "bare": "licence is missing", "link": "leads out"}
    expected |= {"up": "within the bundle", "gone": "missing", "twin": "a copy", "plan": "not JSON", "logs": "--metric"}
    assert reasons.keys() == expected.keys() and all(expected[name] in reasons[name] for name in expected), reasons
    assert [(row["title"], row["quality"]) for board in built["boards"] for row in board["rows"]] == [("good", 0.12)]
    text = "".join(page.read_text() for page in (tmp_path / "site").rglob("*.html"))
    assert "licence is missing" in text and "Not for the site" not in text and str(tmp_path) not in text
    assert "not JSON" in cli("leaderboard", roots["cut"], "--out", tmp_path / "none", status=2).err
    assert "no such file" in cli("leaderboard", tmp_path / "absent", "--out", tmp_path / "none", status=2).err
    assert not (tmp_path / "none").exists()


def test_a_changed_model_is_ranked_with_its_base_whether_or_not_it_is_installed(tmp_path, monkeypatch):
    write_bundle(tmp_path, "Plain", {"quality": 0.11})
    changed = dataclasses.replace(registry.find("cosmoflow"), name="cosmoflow-mine", base="cosmoflow")
    with monkeypatch.context() as installed:
        installed.setattr(registry, "find", lambda name: changed)
        write_bundle(tmp_path, "Mine", {"quality": 0.1, "submission_benchmark": changed.name, "plug_in": changed.rules})
        with_it = build(tmp_path)
    rules_of.cache_clear()
    (board,) = with_it["boards"]
    assert [(row["rank"], row["variant"]) for row in board["rows"]] == [(1, changed.name), (2, None)]
    assert build(tmp_path) == with_it
    rules_of.cache_clear()


def test_a_build_touches_only_its_own_files(tmp_path):
    out, gone = tmp_path / "site", write_bundle(tmp_path, "Gone", kind="class")
    write_bundle(tmp_path, "Kept", kind="class")
    old, kept = (out / entry["page"] for entry in build(tmp_path)["entries"])
    theirs = [out / "CNAME", out / "entries" / "notes-0123abcd.html", out / "entries" / "copy.html"]
    for path in theirs:
        path.write_text(old.read_text() if path.name == "copy.html" else "mine")
    shutil.rmtree(gone)
    build(tmp_path)
    assert sorted(path for path in out.rglob("*") if path.is_file()) == sorted([*theirs, kept, out / "index.html"])
    for path in (kept, out / "index.html"):
        path.write_text("mine")
        before = snapshot(out)
        with pytest.raises(InputError, match=f"{path.name} was not written by mlhpc leaderboard"):
            build(tmp_path)
        assert snapshot(out) == before


def test_budgets_filter_and_the_rest_are_ranked_again(tmp_path, visit):
    write_bundle(tmp_path, "Hungry", {"quality": 0.08, "minutes": 30, "used": (9000, 8e9)}, budget={"memory_gb": 4})
    write_bundle(tmp_path, "Unknown", {"quality": 0.09, "minutes": 1.5})
    write_bundle(tmp_path, "Frugal", {"quality": 0.1, "minutes": 9, "used": (500, 2.01e9)}, authors=["Zoë"])
    write_bundle(tmp_path, "Short", {"quality": 0.3, "status": "aborted", "used": (100, 1e9, 3e9)})
    write_bundle(tmp_path, "Our term", kind="class")
    page = visit(build(tmp_path, tmp_path / "bundles")["index"])
    assert shown(page) == [("1", "Hungry"), ("2", "Unknown"), ("3", "Frugal"), ("4", "Short")]
    assert page.get_by_text("over its memory budget").count() == 1
    page.get_by_role("button", name="Energy").click()
    assert shown(page) == [("4", "Short"), ("3", "Frugal"), ("1", "Hungry"), ("2", "Unknown")]
    page.get_by_label("Rank by").select_option("Time")
    assert shown(page) == [("1", "Unknown"), ("2", "Frugal"), ("3", "Hungry"), ("\N{EN DASH}", "Short")]
    page.get_by_label("Rank by").select_option("Science metric")
    for label, limit, titles in [
        ("Energy ≤", "0.5", ["Frugal", "Short"]),
        ("Host memory ≤", "2.01", ["Frugal", "Short"]),
        ("Host memory ≤", "0", []),
        ("Device memory ≤", "2", ["Hungry", "Unknown", "Frugal"]),
        ("Search", "zoe LAPTOP", ["Frugal"]),
    ]:
        page.get_by_label(label).fill(limit)
        assert shown(page) == [(str(rank), title) for rank, title in enumerate(titles, 1)]
        page.get_by_label(label).fill("")
    page.get_by_label("Energy ≤").fill("0.2")
    assert page.locator("#tally").inner_text() == "Showing 1 of 5; 2 hidden as not measured."
    page.get_by_label("Keep unmeasured").check()
    assert shown(page) == [("1", "Unknown"), ("2", "Short")]
    page.get_by_role("button", name="Clear").click()
    page.get_by_text("Showing 5 of 5.").wait_for()
    page.get_by_label("Kind").select_option("Class report")
    assert not shown(page)
    page.get_by_role("link", name="Our term").click()
    assert page.locator("article").inner_text() == "It works."


def test_markup_stays_text_and_a_write_up_fetches_nothing(tmp_path, visit):
    text = f"""# Heading {MARKUP}

<script>alert(1)</script>

[bad](javascript:alert(1)) [file](file:///etc/hosts) [data](data:image/png;base64,AAAA) [near](other.html)
[good](https://example.org/a) ![remote](https://example.org/b.png) ![bare](//example.org/c.png)
[![badge](https://example.org/d.svg)](https://example.org/e) ![local](curve.svg)

| a | b |
|--:|:-:|
| 1 | {"long" * 100} |
"""
    (home := tmp_path / "work" / "img-src-x-onerror-alert-1-script-b-7-7").mkdir(parents=True)
    shutil.copy(next((REPOSITORY / "tests/formats/bundle-1/images").iterdir()), home / "curve.svg")
    said = dict.fromkeys(("organisation", "licence", "dataset", "hardware", "selection"), MARKUP)
    write_bundle(tmp_path, MARKUP, {"opt_name": MARKUP, "reasons": [MARKUP]}, text, authors=[MARKUP], **said)
    described = system(submitter=MARKUP + "\udcff", system_name=MARKUP, accelerator_model_name=MARKUP)
    write_tree(tmp_path / "bundles" / "org", described=described, opt_name=MARKUP)
    write_run(tmp_path / "bundles" / "<b>run", submission_org=MARKUP, submission_division=MARKUP)
    write_run(tmp_path / "bundles" / "<b>broken", submission_benchmark=MARKUP)
    built = site.build([tmp_path / "bundles"], tmp_path / "site", MARKUP)
    assert len(built["entries"]) == 3 and len(built["left_out"]) == 1
    pages = {entry["kind"]: tmp_path / "site" / entry["page"] for entry in built["entries"]}
    for file in (built["index"], *pages.values()):
        page = visit(file, PHONE)
        assert MARKUP in page.locator("body").text_content() and page.locator("b, [onerror]").count() == 0
        assert page.locator("script").count() == 1
    article = visit(pages["Better science"]).locator("article")
    links = article.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert links == [f"https://example.org/{name}" for name in ("a", "b.png", "e")]
    assert article.locator("img").evaluate_all("images => images.map(i => [i.alt, i.naturalWidth])") == [["local", 120]]
    assert "<script>alert(1)</script>" in article.inner_text()


@pytest.mark.slow
@pytest.mark.usefixtures("scored_once")
def test_the_published_results_are_all_ranked_and_can_be_sorted_and_filtered(published, tmp_path, visit):
    expected = json.loads(shared("real/results/expected.json").read_text())["folders"]
    built = build(tmp_path, *sorted(published.iterdir()))
    assert not built["left_out"]
    assert sorted(entry["source"] for entry in built["entries"]) == sorted(expected)
    for board in built["boards"]:
        known = [expected[row["source"]] for row in board["rows"]]
        assert len({(one["benchmark"], one["division"], one["metric"], one["ruleset"]) for one in known}) == 1
        minutes = [one.get("tts_minutes") or one["ttta_minutes"] for one in known]
        assert [row["seconds"] / 60 for row in board["rows"]] == pytest.approx(minutes, rel=1e-6)
        costs = [one.get("tts_minutes") or -one["models_per_minute"] for one in known]
        assert costs == sorted(costs) and [row["rank"] for row in board["rows"]] == list(range(1, len(known) + 1))
    for entry in built["entries"]:
        assert len(texts(visit(tmp_path / "site" / entry["page"], PHONE), ".plot path")[0]) >= 5

    visit(built["index"], PHONE)
    page = visit(built["index"])
    assert len(shown(page)) == len(expected)
    page.get_by_label("Benchmark").select_option("deepcam")
    assert len(shown(page)) == sum(one["benchmark"] == "deepcam" for one in expected.values())
    board = page.locator(".board:visible").first
    fastest_first = shown(board)
    for order in (fastest_first, fastest_first[::-1]):
        board.get_by_role("button", name="Time to solution").click()
        assert shown(board) == order and len(order) > 2
    page.get_by_label("Search").fill("clemson")
    ((rank, title),) = shown(page)
    page.get_by_role("link", name=title).click()
    assert (rank, page.locator("h1").inner_text()) == ("1", title) and Path(page.url).parent.name == "entries"


def test_zipped_bundles_are_ranked_and_other_archives_are_named(tmp_path):
    (handed := tmp_path / "handed in").mkdir()
    roots = [write_bundle(tmp_path, title, {"seed": seed}) for seed, title in enumerate(["folder", "flat", "windows"])]
    shutil.make_archive(handed / "Zoë", "zip", roots[0].parent, roots[0].name)
    shutil.make_archive(handed / "flat", "zip", roots[1])
    with zipfile.ZipFile(handed / "windows.ZIP", "w") as packed:
        for path in filter(Path.is_file, roots[2].rglob("*")):
            packed.writestr("\\".join(path.relative_to(tmp_path).parts), path.read_bytes())
    shutil.make_archive(handed / "tarred", "gztar", roots[0])
    shutil.make_archive(handed / "wrong", "zip", tmp_path / "work")
    (handed / "cut.zip").write_bytes((handed / "flat.zip").read_bytes()[:200])
    before, built = snapshot(handed), build(tmp_path, handed)
    assert together(built) == [["flat", "folder", "windows"]] and snapshot(handed) == before
    reasons = {Path(fault["source"]).name: fault["reason"] for fault in built["left_out"]}
    wanted = {"cut.zip": "cannot be unpacked", "tarred.tar.gz": "unpack this one", "wrong.zip": "holds no bundle.json"}
    assert reasons.keys() == wanted.keys() and all(wanted[name] in reasons[name] for name in wanted)
