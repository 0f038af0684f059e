"""Whole runs of real tiny models in environments: learning, resuming and evaluating."""

import json
import shutil
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch
from loops import settings_for
from tiny import save_tiny, tiny_model, tiny_tokenizer
from tokenizers import AddedToken

import greenroom
from greenroom.cli import main

PEEK = '<tool_call>{"name": "peek"}</tool_call>'
TEMPLATE = (
    "{% for tool in tools %}?{% endfor %}"
    "{% for one in messages %}{{ one.content }}{% if one.role != 'assistant' %}<turn>{% endif %}{% endfor %}"
)
# Nothing but the tool tells the secret, so a model that doesn't use its answer is right one time in four at best.
VAULT = """
class Vault:
    def start(self):
        self.secret, self.peeked = random.choice("0123"), False
    def peek(self):
        self.peeked = True
        return self.secret
    tools = [peek]
    def step(self, response):
        return float(self.peeked and response.endswith(self.secret))
    def state(self):
        return [self.secret, self.peeked]
    def restore(self, state):
        self.secret, self.peeked = state
"""
COUNTER = """
class Counter:
    def start(self, prompt):
        self.total = 0
        return f"{prompt} {random.randrange(100)}"
    def step(self, response):
        self.total += len(response) + random.randrange(3)
        return str(self.total), self.total % 3 - 1, self.total > 9
"""
SAVING = """\
    def state(self): return {"total": self.total}
    def restore(self, state): self.total = state["total"]
"""


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("chat"), chat=True)


def train(settings, folder, stops=()):
    """Train to the end, closing and resuming after each of `stops`. Returns the episodes, metrics and weights."""
    for stop in (*stops, settings["steps"]):
        with greenroom.Trainer({**settings, "output_dir": str(folder)}, data=["0"]) as trainer:
            while trainer.steps_done < stop:
                trainer.step()
    episodes, metrics = (
        [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
        for name in ("episodes", "metrics")
    )
    metrics = [{name: one[name] for name in one if not name.startswith(("time/", "memory/"))} for one in metrics]
    return episodes, metrics, [(folder / role / "model.safetensors").read_bytes() for role in ("actor", "critic")]


def counting(model, env, **more):
    stops = list("aeiou0123456789")
    common = {"steps": 5, "rollout.window": 3, "rollout.stop": stops, "critic.warmup_steps": 1, "log.tokens": True}
    return settings_for(model, {"env": f"{env}:Counter", **common, **more})


def save_guesser(folder):
    """A tiny model that has been taught the format alone: it calls the tool half the time, and answers at random."""
    tokenizer = tiny_tokenizer(alphabet="0123?ab")
    tokenizer.add_tokens(AddedToken(PEEK, special=False))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    model = tiny_model(vocab_size=len(tokenizer))
    called = [f"?0<turn>{PEEK}{told}<turn>{said}" for told in "0123" for said in "0123"]
    batch = tokenizer(called + [f"?0<turn>{said}" for said in "0123" * 4], padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(40):
        optimizer.zero_grad()
        model(batch.input_ids, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return str(folder)


def test_a_tiny_model_learns_to_use_a_tools_answer_across_windows_and_resumes_exactly(code, tmp_path):
    rollout = {"prompts": 64, "samples": 1, "max_new_tokens": 3, "window": 1, "stop": [*"0123", "</tool_call>"]}
    learning = {"actor.lr": 1.5e-3, "actor.entropy_coef": 0.05, "critic.epochs": 2, "advantage.cut": "critic"}
    settings = {"env": f"{code(VAULT)}:Vault", "steps": 70, "checkpoint.every": 65, **learning}
    settings = settings_for(save_guesser(tmp_path / "model"), settings) | {"rollout": rollout}

    episodes, metrics, _ = unbroken = train(settings, tmp_path / "run")
    first, last = (fmean(one["reward"] for one in some) for some in (episodes[:200], episodes[-200:]))
    assert first < 0.25 and last > 0.8
    assert metrics[65 - 1]["episodes/paused"] > 0
    shutil.rmtree(tmp_path / "run/checkpoints/step_70")
    assert train(settings, tmp_path / "run") == unbroken


def test_a_run_resumed_after_every_step_equals_an_unbroken_one_with_other_workers(code, chat_model, tmp_path, caplog):
    env = code(COUNTER + SAVING)
    unbroken = train(counting(chat_model, env, **{"scoring.workers": 2}), tmp_path / "unbroken")
    assert any(len(one["messages"]) > 4 and len(set(one["steps"])) > 2 for one in unbroken[0])
    assert train(counting(chat_model, env), tmp_path / "resumed", stops=[1, 2, 3, 4]) == unbroken
    assert "start again" not in caplog.text


@pytest.mark.parametrize(
    ("saving", "notice"),
    [
        ("", "start again"),
        (SAVING.replace("self.total}", "{1}}"), "JSON can't hold"),
        (SAVING.replace('{"total"', "{1"), "not text"),
    ],
    ids=["no methods", "a set", "a number as a key"],
)
def test_episodes_with_no_saved_state_restart_with_a_notice_and_none_is_lost(
    code, chat_model, tmp_path, caplog, saving, notice
):
    episodes, metrics, _ = train(counting(chat_model, code(COUNTER + saving), steps=6), tmp_path / "run", stops=[1])
    assert f"{metrics[0]['episodes/paused']} paused episodes start again" in caplog.text and notice in caplog.text
    assert {one["id"] for one in episodes} >= set(range(6))
    assert all(one["steps"][0] > 1 and len(one["prompt"].split()) == 2 for one in episodes if one["step"] > 1)


def test_a_paused_episode_is_never_resumed_in_another_environment(code, chat_model, tmp_path):
    env = code(COUNTER + SAVING + "class Other(Counter): pass")
    train(counting(chat_model, env, steps=1), tmp_path / "run")
    with pytest.raises(greenroom.InputError, match="env from"):
        train(counting(chat_model, env) | {"env": f"{env}:Other"}, tmp_path / "run")


def test_evaluation_plays_the_environment_and_leaves_training_as_it_was(code, chat_model, tmp_path):
    (tmp_path / "held.jsonl").write_text("".join(json.dumps({"prompt": str(row)}) + "\n" for row in range(8)))
    env, evaluating = code(COUNTER), {"data.eval": str(tmp_path / "held.jsonl"), "eval.every": 1}
    plain = train(counting(chat_model, env), tmp_path / "plain")
    episodes, metrics, weights = train(counting(chat_model, env, **evaluating), tmp_path / "evaluated")
    assert (episodes, weights) == (plain[0], plain[2])
    assert [(one["eval/prompts"], one["eval/failed"]) for one in metrics] == [(8, 0)] * 5


@pytest.mark.parametrize("more", [{"rollout.lag": 1}, {"advantage.cut": "critic", "actor.kl_coef": 0.1}], ids=str)
def test_other_settings_resume_exactly_too(code, chat_model, tmp_path, more):
    settings = counting(chat_model, code(COUNTER + SAVING), **more)
    assert train(settings, tmp_path / "resumed", stops=[2]) == train(settings, tmp_path / "unbroken")


@pytest.mark.parametrize("workers", [0, 1])
def test_the_objects_of_paused_episodes_are_closed_with_the_run(code, chat_model, tmp_path, capfd, workers):
    env = code(COUNTER + "    def close(self): print('closed!')")
    _, (metrics,), _ = train(counting(chat_model, env, steps=1, **{"scoring.workers": workers}), tmp_path / "run")
    assert metrics["episodes/paused"] > 0 and capfd.readouterr().err.count("closed!") == 6


def test_a_class_from_a_script_or_a_notebook_can_be_given_as_it_is(chat_model, tmp_path, monkeypatch):
    class Game:
        def step(self, response):
            return 1

    settings = settings_for(chat_model, {"env": Game, "steps": 1, "scoring.workers": "auto"})
    with pytest.raises(greenroom.InputError, match="at the top level"):
        train(settings, tmp_path)
    Game.__module__, Game.__qualname__ = "__main__", "Game"
    monkeypatch.setattr(sys.modules["__main__"], "Game", Game, raising=False)
    assert train(settings, tmp_path)[1][0]["reward/mean"] == 1


def test_the_shipped_example_trains_and_evaluates(chat_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = f"guess/config.yaml model={chat_model} steps=3 scoring.workers=0"
    for command in ("init guess", f"train {config}", f"eval {config} data.eval=guess/games.jsonl --json"):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            main(command.split())
    assert json.loads(capsys.readouterr().out)["eval/prompts"] == 8
    last = json.loads(Path("guess/run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["env/turns"] > 1 and last["episodes/failed"] == 0


PROMPTLESS = """
class Env:
    def start(self, high, answer):
        return f"up to {high + answer}" if high else None

    def step(self, response):
        return "more", 1.0, False

    state = restore = lambda *_: {}
"""


def test_rows_need_no_prompt_where_start_writes_one(code, chat_model, tmp_path, caplog):
    rows = [{"high": high, "answer": 10} for high in range(8)]
    settings = settings_for(chat_model, {"env": code(PROMPTLESS), "rollout.window": 4, "steps": 8})
    settings["data"] = {"shuffle": False}

    def episodes(name, *stops):
        for steps in stops:
            greenroom.train(settings | {"output_dir": str(tmp_path / name), "steps": steps}, data=rows)
        return [json.loads(line) for line in (tmp_path / name / "episodes.jsonl").read_text().splitlines()]

    unbroken = episodes("unbroken", 8)
    assert {one["row"] for one in unbroken if one["end"] == "failed"} == {0}
    assert "returned None, and the data has no prompt" in caplog.text
    assert all(f"up to {one['row'] + 10}" in str(one["prompt"]) for one in unbroken if one["row"])
    assert episodes("resumed", 4, 8) == unbroken


def test_rows_need_a_prompt_where_there_is_no_start(code, chat_model, tmp_path):
    settings = settings_for(chat_model, {"env": code("class Env:\n    def step(self, response): pass")})
    with pytest.raises(greenroom.InputError, match="holds the prompt"):
        greenroom.train(settings | {"output_dir": str(tmp_path / "run")}, data=[{"high": 1}])
