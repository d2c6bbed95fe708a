"""Reading scores, and the config of the launch that produced them, from fast-reid's output."""

import json

import pytest

from fastvehicle import UserError
from fastvehicle.leaderboards.readers import read_sources

LOG_PREFIX = "[06/09 20:28:08] fastreid.evaluation.testing INFO: "
SIZES_LOG = f"""{LOG_PREFIX}=> Loaded VeRi in csv format: \n\x1b[36m| subset   | # ids   | # images   | # cameras   |
|:---------|:--------|:-----------|:------------|
| query    | 200     | 1678       | 19          |
| gallery  | 200     | 11579      | 19          |\x1b[0m
"""


def format_score_table(header="Dataset", *rows):
    lines = [f"| {header}   | Rank-1   | mAP   |", "|:--|:--|:--|"]
    lines += [f"| {row} |" for row in rows or ["VeRi      | 95.00    | 78.00"]]
    return (
        f"{LOG_PREFIX}Evaluation results in csv format: \n\x1b[36m" + "\n".join(lines) + "\x1b[0m\n"
    )


def format_config(rerank=False, expand=False, tests="('VeRi',)"):
    test_section = (
        f"TEST:\n  AQE:\n    ENABLED: {expand}\n  RERANK:\n    ENABLED: {rerank}\n    K1: 20\n"
    )
    return f"DATASETS:\n  TESTS: {tests}\nSOLVER:\n  MAX_EPOCH: 60\n{test_section}"


def format_launch_log(**settings):
    return (
        f"{LOG_PREFIX}Rank of current process: 0. World size: 1\n"
        f"{LOG_PREFIX}Contents of args.config_file=a.yml:\n{format_config()}\n"
        f"{LOG_PREFIX}Running with full config:\nOUTPUT_DIR: a: b\n{format_config(**settings)}"
    )


@pytest.fixture
def read_run(tmp_path):
    def write_and_read(log="", metrics="", encoding="utf-8", **settings):
        (tmp_path / "config.yaml").write_text(format_config(**settings))
        (tmp_path / "log.txt").write_bytes(log.encode(encoding))
        (tmp_path / "metrics.json").write_text(metrics)
        return read_sources([tmp_path])[1]

    return write_and_read


@pytest.mark.parametrize(
    "result_text",
    [
        format_score_table(),
        format_score_table().replace("\n", "\r\n"),
        format_score_table("Datasets"),
        format_score_table("Datasets", "VeRi | 95.00% | 78.00%"),
        f"{LOG_PREFIX}Metric: Rank-1,    mAP\n{LOG_PREFIX}VeRi: 95.0%, 78.0%\n",
        f"{LOG_PREFIX}Task: Rank-1\n{LOG_PREFIX}95.0%\n{LOG_PREFIX}Task: mAP\n{LOG_PREFIX}78.0%\n",
    ],
)
def test_read_fastreid_entries_parses_every_log_format(result_text, read_run):
    (entry,) = read_run(format_launch_log() + SIZES_LOG + result_text)
    assert (entry.row.scores, entry.protocol.split_id) == ({"mAP": 78, "Rank-1": 95}, "")


def test_read_fastreid_entries_reads_multiple_datasets(read_run):
    entries = read_run(
        format_score_table("Datasets", "Small | 9.00% | 8.00%", "Large | 0.70% | 0.60%")
    )
    assert {entry.row.dataset: entry.row.scores["mAP"] for entry in entries} == {
        "Small": 8,
        "Large": 0.6,
    }


@pytest.mark.parametrize("is_enabled", [True, False])
def test_read_fastreid_entries_ignores_later_launch_without_scores(is_enabled, read_run):
    later_settings = {"rerank": not is_enabled, "expand": not is_enabled, "tests": "('Other',)"}
    log = (
        format_launch_log(rerank=is_enabled, expand=is_enabled)
        + format_score_table()
        + format_launch_log(**later_settings)
    )
    (entry,) = read_run(log, **later_settings)
    assert entry.row.dataset == "VeRi"
    assert entry.protocol.is_reranked == is_enabled
    assert bool(entry.row.uses) == is_enabled


def test_read_fastreid_entries_uses_last_evaluation(read_run):
    last_table = format_score_table("Dataset", "VeRi | 90.00 | 70.00")
    (entry,) = read_run(
        format_launch_log(rerank=True)
        + SIZES_LOG
        + format_score_table()
        + format_launch_log()
        + last_table
    )
    assert (entry.row.scores["mAP"], entry.protocol.is_reranked) == (70, False)
    assert entry.protocol.split_id, "Image counts from another launch must not be used."


def test_read_fastreid_entries_accepts_non_utf8_log(read_run):
    (entry,) = read_run(f"{LOG_PREFIX}D:\\车辆\n" + format_score_table(), encoding="gbk")
    assert entry.row.scores["mAP"] == 78


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"mAP": 0.78, "Rank-1": 1.0}, 78),
        ({"VeRi/mAP": 0.78}, 78),
        ({"mAP": 78.0, "Rank-1": float("nan")}, 78),
        ({"mAP": 0.78, "Rank-1": 0.5, "metric": 0.64}, 0.78),
    ],
)
def test_read_fastreid_entries_converts_metrics_json_to_percent(record, expected, read_run):
    (entry,) = read_run(metrics=json.dumps(record) + '\n{"mAP": 0.9{"total_loss": 1}\n')
    assert entry.row.scores["mAP"] == pytest.approx(expected)


def test_read_fastreid_entries_rejects_ambiguous_launch(read_run):
    with pytest.raises(UserError, match="does not show which dataset and settings"):
        read_run(format_launch_log(rerank=True) + format_launch_log(), '{"mAP": 78.0}\n')


def test_read_fastreid_entries_rejects_run_without_scores(read_run):
    with pytest.raises(UserError, match="no scores yet"):
        read_run(format_launch_log(), '{"total_loss": 1}\n')


def test_read_fastreid_entries_reads_plugin_keys_of_first_release(read_run):
    plugin_keys = "  AP: trapezoid\n  CENTRE_CAMERAS: True\n  FUSION:\n    MEMBERS: ['a']\n"
    (entry,) = read_run(format_launch_log() + plugin_keys + format_score_table())
    assert entry.protocol.ap == "trapezoid"
    assert entry.row.uses == ["test cameras", "fusion with other models"]
