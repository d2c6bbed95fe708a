import logging

import pytest

from fastvehicle.compat.internals import redirect_log
from fastvehicle.utils.logging import logger, training_logger


@pytest.fixture
def write_log(tmp_path):
    def write_lines():
        with redirect_log(tmp_path / "log.txt"):
            logger.info("message")
            training_logger.info("progress")
            training_logger.debug("detail")
        return [line.split()[-1] for line in (tmp_path / "log.txt").read_text().splitlines()]

    yield write_lines
    logger.setLevel(logging.INFO)


def test_logger_prints_info_records_by_default(write_log, capsys):
    write_log()
    assert capsys.readouterr().err.split() == ["message", "progress"]


def test_logger_level_silences_the_terminal_but_not_the_log_file(write_log, capsys):
    logging.getLogger("fastvehicle").setLevel(logging.WARNING)
    assert write_log() == ["progress", "detail"]
    assert capsys.readouterr().err == ""


def test_logger_prints_control_characters_and_markup_as_text(capsys):
    logger.info("[red]100%\x1b[0m")
    assert capsys.readouterr().err == "[red]100%\\x1b[0m\n"
