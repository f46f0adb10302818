"""The A3M and HHR readers, on seeded random texts."""

import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.benchmarks.openfold.data import a3m, hhr

TOKENS = "ARNDCQEGHILKMFPSTWYVX-"
ALIGNED = "ARNDBZUJOX-"
ENDINGS = st.sampled_from(["\n", "\r\n"])


@st.composite
def alignments(draw):
    """Three texts, and the rows that they hold: each a list of cells, which are an insertion and a letter."""
    length, ending = draw(st.integers(1, 4)), draw(ENDINGS)
    insertions = st.text("acdz", max_size=3)
    row = st.lists(st.tuples(insertions, st.sampled_from(ALIGNED)), min_size=length, max_size=length)
    texts, rows = [], []
    for _ in range(3):
        lines = draw(st.sampled_from([[], ["#A3M#"], [""]]))
        for cells in draw(st.lists(row, max_size=4)):
            rows.append(cells)
            letters = "".join(map("".join, cells)) + draw(insertions)
            lines += [">name >with #marks", *re.findall(f".{{1,{draw(st.integers(1, 9))}}}", letters)]
            lines += draw(st.sampled_from([[], ["# a remark"], [""]]))
        texts.append((ending.join(lines) + draw(st.sampled_from(["", ending]))).encode())
    return texts, rows, length


@given(alignments())
def test_an_alignment_keeps_the_first_of_each_row_with_its_deletions(case):
    texts, rows, length = case
    kept = {}
    for cells in rows or [[("", "B")] * length]:
        kept.setdefault("".join(letter for _, letter in cells), [len(inserted) for inserted, _ in cells])
    msa = a3m.read_msa(texts, "B" * length)
    usual = str.maketrans("BZUJO", "DECXX")
    assert msa.tokens.tolist() == [list(map(TOKENS.index, letters.translate(usual))) for letters in kept]
    assert msa.deletions.tolist() == list(kept.values())


@given(st.text(">#\n\r\0 AC-.*aé", max_size=30))
def test_any_text_is_an_alignment_of_the_chains_length_or_is_refused(text):
    with contextlib.suppress(ValueError):
        msa = a3m.read_msa([b">q\nAC\n" + text.encode()], "AC")
        assert msa.tokens.shape == msa.deletions.shape and msa.tokens[0].tolist() == [0, 4] and msa.tokens.max() <= 21


@pytest.mark.parametrize(
    ("text", "said"), [(b">q\nAC\n>r\nA", "a row has 1 columns"), (b"AC", "does not start"), (b">q\nA*", r"'\*'")]
)
def test_a_damaged_alignment_is_refused_with_the_cause(text, said):
    with pytest.raises(ValueError, match=said):
        a3m.read_msa([text], "AC")


def test_rare_letters_of_a_chains_own_sequence_are_unknown():
    assert a3m.own_tokens("AVBZUJOX").tolist() == [0, 19, *[20] * 6]


@st.composite
def hits(draw):
    length = draw(st.integers(1, 30))
    query, hit = (draw(st.text("ACQTX-", min_size=length, max_size=length)) for _ in range(2))
    name = draw(st.sampled_from(["1ABC_A", "1e10_NA", "9XYZ_a1."]))
    return hhr.Hit(name, draw(st.integers(0, 9999)), draw(st.integers(0, 99999)) / 10, query, hit)


def report(found, width, start):
    lines = ["Query         No 1", "", " No Hit                Prob", "  1 1ABC_A Q T          7.5", ""]
    for number, hit in enumerate(found, 1):
        figures = f"Probab=7.5  Aligned_cols={hit.aligned_cols}  Similarity=-0.3  Sum_probs={hit.sum_probs}  Neff=4.5"
        lines += [f"No {number}", f">{hit.name} No 7 Q T Aligned_cols=1", figures, ""]
        for at in range(0, len(hit.query), width):
            for label, letters in (("Q query", hit.query), (f"T {hit.name}", hit.hit)):
                piece = letters[at : at + width]
                lines.append(f"{label[0]} ss_pred             {'H' * len(piece)}")
                lines.append(f"{label:<17}{start:>4} {piece} {start + at:>4} (73)")
                lines.append(f"{label[0] + ' Consensus':<17}{start:>4} {'~' * len(piece)} {start + at:>4} (73)")
            lines += ["T ss_dssp             HH", "Confidence            34", ""]
    return lines


@given(st.lists(hits(), max_size=4), st.integers(1, 40), st.integers(1, 20000), ENDINGS)
def test_a_report_gives_its_hits_however_it_is_wrapped_and_numbered(found, width, start, ending):
    assert hhr.read_hits(ending.join(report(found, width, start)).encode()) == found


@given(hits(), st.data())
def test_a_damaged_report_is_refused_or_gives_whole_columns(hit, data):
    text = "\n".join(report([hit], 12, 1)).encode()
    at = data.draw(st.integers(0, len(text)))
    with contextlib.suppress(ValueError):
        for found in hhr.read_hits(
            text[:at] + data.draw(st.binary(max_size=2)) + text[at + data.draw(st.integers(0, 40)) :]
        ):
            assert len(found.query) == len(found.hit) and re.fullmatch("[A-Z-]*", found.query + found.hit)
