"""`load_config` accepts equivalent spellings, and reports the location of a syntax or type error."""

import pytest

from fastvehicle import UserError
from fastvehicle.config.loading import load_config

BASE_TEXT = (
    "_BASE_: gmbff_custom.yml\nSOLVER:\n  BASE_LR: 0.00035\n  MAX_EPOCH: 10\nOUTPUT_DIR: logs/a\n"
)


@pytest.fixture
def load_config_text(tmp_path):
    def load(text):
        (tmp_path / "custom.yml").write_bytes(text.encode())
        return load_config(tmp_path / "custom.yml")

    return load


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + BASE_TEXT,
        BASE_TEXT.replace("\n", "\r\n"),
        BASE_TEXT.replace("0.00035", "35e-5"),
        BASE_TEXT.replace("10", '"10"'),
        BASE_TEXT.replace("10", "010"),
        BASE_TEXT + "OUTPUT_DIR: logs/a\n",
        BASE_TEXT + "TEST:\n  # EVAL_PERIOD: 1\n",
        BASE_TEXT.replace("BASE_LR: 0.00035", "<<: {BASE_LR: 0.00035, MAX_EPOCH: 3}"),
    ],
)
def test_load_config_accepts_equivalent_spellings(text, load_config_text):
    assert load_config_text(text) == load_config_text(BASE_TEXT)


def test_load_config_reads_null_list_as_empty(load_config_text):
    assert load_config_text("DATASETS:\n  TESTS:\n").DATASETS.TESTS == ()


@pytest.mark.parametrize("name", ["010", "1.10", "off", "2024-01-05", "12:30", "1_000"])
def test_load_config_preserves_string_values(name, load_config_text):
    assert name == load_config_text(f"OUTPUT_DIR: {name}").OUTPUT_DIR


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE_TEXT + "SOLVER:\n  MAX_EPOCH: 3\n", "line 6: SOLVER is also set on line 2"),
        (BASE_TEXT.replace("BASE_LR", "MAX_EPOCH"), "line 4: MAX_EPOCH is also set on line 3"),
        (BASE_TEXT.replace("  ", "\t"), "line 3: found character .* cannot start any token"),
        (BASE_TEXT.replace("  MAX", " MAX"), "line 4: .*indentation"),
        (BASE_TEXT.replace("0.00035", "0,00035"), "SOLVER.BASE_LR .* must be of type float"),
        (BASE_TEXT + "INPUT:\n  SIZE_TEST: [64 64]", "INPUT.SIZE_TEST .* must be of type int"),
        (BASE_TEXT.replace("LR: ", "LR:\xa0"), "line 4: mapping values are not allowed"),
        ("SEED: !!python/object/apply:eval ['1']", "line 1: .*plain YAML"),
    ],
)
def test_load_config_error_names_line_or_key(text, message, load_config_text):
    with pytest.raises(UserError, match=message):
        load_config_text(text)
