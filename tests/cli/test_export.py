import json
import shutil

import pytest
from runs.toy import hashes, run_toy, write_rows
from tiny import CHAT_TEMPLATE, save_tiny
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer

from greenroom.cli import main


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run whose best step is its first, and whose model and data are gone."""
    inputs, folder = tmp_path_factory.mktemp("inputs"), tmp_path_factory.mktemp("run")
    overrides = f"data.eval={write_rows(inputs / 'eval.jsonl')}", "eval.every=1", "checkpoint.keep_best=true"
    run_toy(save_tiny(inputs / "model", chat=True), folder, *overrides, reward=lambda response: 1.0)
    shutil.rmtree(inputs)
    return folder


def export(*arguments):
    with pytest.raises(SystemExit) as end:
        main(["export", *map(str, arguments)])
    return end.value.code


@pytest.mark.parametrize(
    ("source", "options", "step"),
    [("", [], 6), ("checkpoints", [], 6), ("checkpoints/step_4", [], 4), ("", ["--best"], 1)],
)
def test_a_checkpoint_becomes_hugging_face_folders(run, tmp_path, capsys, source, options, step):
    assert export(run / source, tmp_path / "out", *options) == 0
    assert capsys.readouterr().out.split() == [str(tmp_path / "out" / role) for role in ("actor", "critic")]
    for role, kind in (("actor", AutoModelForCausalLM), ("critic", AutoModelForTokenClassification)):
        folder = tmp_path / "out" / role
        assert hashes(folder).items() > hashes(run / "checkpoints" / f"step_{step}" / role).items()
        assert not any(kind.from_pretrained(folder, output_loading_info=True)[1].values())
        assert AutoTokenizer.from_pretrained(folder).chat_template == CHAT_TEMPLATE


def test_damage_is_passed_over_in_a_run_and_refused_in_a_named_checkpoint(run, tmp_path, capsys):
    run = shutil.copytree(run, tmp_path / "run")
    (run / "checkpoints" / "step_6" / "actor" / "model.safetensors").write_bytes(b"")
    assert export(run / "checkpoints" / "step_6", tmp_path / "out") == 2
    assert not (tmp_path / "out").exists()
    assert export(run, tmp_path / "out") == 0
    assert capsys.readouterr().err.count("step_6 is damaged") == 2
    assert json.loads((tmp_path / "out" / "actor" / "trained.json").read_text()) == {"step": 4}


def test_nothing_is_overwritten(run, tmp_path, capsys):
    (tmp_path / "critic").mkdir()
    (tmp_path / "critic" / "mine.txt").touch()
    assert export(run, tmp_path) == 2
    assert export(run, tmp_path / "critic" / "mine.txt") == 2
    assert list(hashes(tmp_path)) == ["critic/mine.txt"]
    assert "already exists" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["missing", "actor", "config.yaml", "x" * 300])
def test_what_is_no_run_or_checkpoint_is_refused(run, tmp_path, capsys, source):
    assert export(run / source, tmp_path / "out") == 2
    assert "checkpoints/step_N" in capsys.readouterr().err
