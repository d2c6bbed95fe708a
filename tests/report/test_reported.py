"""Parsing a user's CSV file of reported scores."""

import pytest

from fastvehicle import UserError
from fastvehicle.leaderboards.readers import read_reported_entries


@pytest.fixture
def read_entry(tmp_path):
    def read_cells(**cells):
        row = {"dataset": "VeRi", "model": "mine", "mAP": "80.4", **cells}
        (tmp_path / "rows.csv").write_text(f"{';'.join(row)}\n{';'.join(row.values())}\n", "utf-8")
        return read_reported_entries(tmp_path / "rows.csv")[0]

    return read_cells


def convert_to_full_width(text):
    return "".join(chr(ord(character) + 0xFEE0) for character in text)


@pytest.mark.parametrize(
    "cell", ["8.04E+01", "8,04e1", "804E-1", "+80.4 %", convert_to_full_width("80.4")]
)
def test_read_reported_entries_accepts_number_formats(cell, read_entry):
    assert read_entry(mAP=cell).row.scores == {"mAP": 80.4}


def test_read_reported_entries_accepts_low_score_with_percent_sign(read_entry):
    assert read_entry(mAP="0.8%").row.scores == {"mAP": 0.8}


@pytest.mark.parametrize("cell", ["8.04E+02", "-80.4", "inf", "1e999", "about 80", "8.04E-01"])
def test_read_reported_entries_rejects_invalid_score_with_line_number(cell, read_entry):
    with pytest.raises(UserError, match="line 2"):
        read_entry(mAP=cell)


@pytest.mark.parametrize("cell", ["", "-", "\N{EM DASH}", "N/A", "NaN"])
def test_read_reported_entries_ignores_missing_values(cell, read_entry):
    assert read_entry(R1=cell, rerank=cell, protocol=cell) == read_entry()


def test_read_reported_entries_normalizes_protocol_spelling(read_entry):
    variant = read_entry(dataset=convert_to_full_width("VeRi"), protocol="Cross Camera", rerank="✗")
    assert variant.protocol == read_entry().protocol


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *((cell, False) for cell in ("without", "w/o RR", "no re-ranking", "FALSE")),
        *((cell, True) for cell in ("TRUE", "k-reciprocal", "normal", "with")),
    ],
)
def test_read_reported_entries_parses_rerank_flag(cell, expected, read_entry):
    assert read_entry(rerank=cell).protocol.is_reranked == expected


def test_read_reported_entries_reads_ap_and_split_id(read_entry):
    protocol = read_entry(ap="trapezoid", split="269331ce072d425d9bca").protocol
    assert (protocol.ap, protocol.split_id) == ("trapezoid", "269331ce072d425d9bca")


def test_read_reported_entries_ignores_unrelated_ap_and_split_values(read_entry):
    assert read_entry(AP="80.4", split="test").protocol == read_entry().protocol
