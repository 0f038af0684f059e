import json
import shutil

import pytest
import torch
from models.critic.checkpoints import IDS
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


@pytest.mark.parametrize("adapted", [["actor", "critic"], ["actor"], ["critic"]])
def test_lora_is_exported_as_an_adapter_or_merged(tmp_path, adapted):
    base = save_tiny(tmp_path / "base", chat=True)
    run = run_toy(base, tmp_path / "run", "steps=4", *(f"{role}.lora.rank=2" for role in adapted))
    assert export(run, tmp_path / "plain") == export(run, tmp_path / "merged", "--merge") == 0
    kinds = {"actor": AutoModelForCausalLM, "critic": AutoModelForTokenClassification}
    expected = {role: kind.from_pretrained(run / role, num_labels=1)(IDS).logits for role, kind in kinds.items()}
    shutil.rmtree(base)
    for role, kind in kinds.items():
        plain, merged = tmp_path / "plain" / role, tmp_path / "merged" / role
        assert hashes(plain) == hashes(run / role)
        assert (plain / "adapter_config.json").exists() == (role in adapted) == (hashes(merged) != hashes(plain))
        torch.testing.assert_close(kind.from_pretrained(merged)(IDS).logits, expected[role], atol=1e-5, rtol=0)
        assert AutoTokenizer.from_pretrained(merged).chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize("role", ["actor", "critic"])
@pytest.mark.parametrize("fate", ["gone", "changed"])
def test_a_merge_without_the_true_base_is_refused_and_writes_nothing(tmp_path, capsys, role, fate):
    bases = {each: save_tiny(tmp_path / each) for each in ("actor", "critic")}
    lora = "actor.lora.rank=2", "critic.lora.rank=2", f"critic.model={bases['critic']}"
    run = run_toy(bases["actor"], tmp_path / "run", *lora, until=1)
    shutil.rmtree(bases[role])
    if fate == "changed":
        save_tiny(tmp_path / role, seed=1)
    assert export(run, tmp_path / "out", "--merge") == 2
    assert f"the adapter {run}/checkpoints/step_1/{role}" in capsys.readouterr().err
    assert not hashes(tmp_path / "out")
    assert export(run, tmp_path / "out") == 0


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
