import subprocess
import sys
from pathlib import Path

import pytest

from greenroom.cli.arguments import config_from

HEAVY = "torch", "transformers", "datasets", "numpy"


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["train", "model=m", "stps=1"], 2)])
def test_help_and_a_config_error_need_no_heavy_library(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "greenroom", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "greenroom.config" in imported
    assert imported.isdisjoint(HEAVY)


@pytest.mark.parametrize("command", ["train", "plan", "eval"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model=m", "actor.epoch=2"], "unknown key actor.epoch; the nearest is actor.epochs"),
        (["model=m", "\x1b[2J=1"], "unknown key \\x1b[2J"),
        (["missing.yaml"], "No such file: missing.yaml"),
        (["model=m", "steps", "=", "2"], "Write no spaces around ="),
        (["model=m", "data.system=be", "brief"], "quote a value that has spaces"),
    ],
)
def test_bad_input_is_one_line_on_standard_error_and_status_2(greenroom, command, arguments, message):
    result = greenroom(command, *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_a_config_file_may_come_last_and_have_an_equals_sign_in_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lr=1").mkdir()
    Path("lr=1/config.yaml").write_text("model: m\nsteps: 3\nseed: 4")
    config = config_from(["steps=5", "lr=1/config.yaml"])
    assert (config.steps, config.seed) == (5, 4)
