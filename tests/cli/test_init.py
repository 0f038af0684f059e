import shlex
from pathlib import Path

import pytest

from greenroom.cli.init import EXAMPLES
from greenroom.config import load_config

NAMES = sorted(folder.name for folder in EXAMPLES.iterdir() if folder.is_dir() and folder.name != "__pycache__")


@pytest.mark.parametrize("name", NAMES)
def test_an_example_is_copied_whole_with_the_command_that_trains_it(greenroom, tmp_path, name):
    result = greenroom("init", name, "my runs/first")
    assert (result.status, shlex.split(result.out)) == (0, ["greenroom", "train", "my runs/first/config.yaml"])
    config = load_config("my runs/first/config.yaml")
    assert Path(config.data.train).is_file()
    assert Path(config.data.train).is_relative_to(tmp_path)


def test_copying_again_keeps_edits_and_restores_what_is_missing(greenroom):
    assert greenroom("init", NAMES[0]).status == 0
    folder = Path(NAMES[0])
    files = sorted(folder.iterdir())
    for file in files:
        file.unlink()
    (folder / "config.yaml").write_text("edited")
    result = greenroom("init", NAMES[0])
    assert (result.status, (folder / "config.yaml").read_text(), sorted(folder.iterdir())) == (0, "edited", files)
    assert f"Kept {folder / 'config.yaml'}" in result.err


@pytest.mark.parametrize("arguments", [[], ["missing"]])
def test_without_a_known_name_the_examples_are_listed(greenroom, arguments):
    result = greenroom("init", *arguments)
    assert result.status == 2
    assert f"the examples are {', '.join(NAMES)}" in result.err


def test_a_file_in_the_folders_place_is_refused_and_kept(greenroom):
    Path("taken").write_text("mine")
    result = greenroom("init", NAMES[0], "taken")
    assert (result.status, Path("taken").read_text()) == (2, "mine")
    assert "choose another folder" in result.err
