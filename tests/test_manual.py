"""The README and the manual, run as they are printed, with a tiny model in place of each real one."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main
import yaml
from loops import loop_for
from tiny import save_tiny
from transformers import AutoModelForCausalLM

from greenroom.cli import main
from greenroom.cli.app import app
from greenroom.config import load_config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", Path(page).read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def commands(page):
    lines = "\n".join(blocks(page, "sh", "console"))
    return [shlex.split(line, comments=True) for line in re.findall(r"(?:^|\s)greenroom ([^&>\n]+)", lines)]


def succeed(*arguments):
    with pytest.raises(SystemExit) as end:
        main(arguments)
    assert end.value.code == 0


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_tiny(tmp_path / "tiny", chat=True)


def test_the_readme_leads_from_a_csv_to_a_model_that_transformers_loads(model):
    for name, language in [("questions.csv", "csv"), ("reward.py", "python"), ("config.yaml", "yaml")]:
        [text] = blocks(PAGES[0], language)
        Path(name).write_text(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model))
    assert len(commands(PAGES[0])) == 3
    for command in commands(PAGES[0]):
        succeed(*command)
    assert AutoModelForCausalLM.from_pretrained("run/actor") and Path("run/report.html").exists()


def test_the_python_api_and_the_commands_that_follow_a_run(model, capsys):
    [snippet] = blocks(ROOT / "docs/runs.md", "python")
    exec(snippet.replace("distilbert/distilgpt2", model).replace(": 32", ": 2").replace("runs/short", "runs/sums"), {})
    assert "'step': 30" in capsys.readouterr().out
    succeed(*commands(ROOT / "docs/runs.md")[-1])
    succeed(*commands(ROOT / "docs/report.md")[0])
    assert Path("sums-model/actor/config.json").exists() and Path("runs/sums/report.html").exists()


def test_the_manuals_reward_and_environment_train(model):
    Path("score.py").write_text(blocks(ROOT / "docs/rewards.md", "python")[0])
    Path("game.py").write_text(blocks(ROOT / "docs/environments.md", "python")[0])
    scored = loop_for(model, {"reward": "score.py:reward"}, reward=None, data=[{"prompt": "1+1?", "answer": "2"}])
    played = loop_for(model, {"env": "game.py:Game"}, reward=None, data=[{"high": 9}])
    for loop in (scored, played):
        metrics = loop.step(1).metrics
        loop.close()
        assert metrics["episodes/finished"] == 6 and metrics["reward/mean"] != 0


@every_page
def test_every_command_has_real_flags_and_keys(page):
    known = typer.main.get_command(app).commands
    for name, *arguments in commands(page):
        flags = {flag for parameter in known[name].params for flag in parameter.opts}
        assert {each for each in arguments if each.startswith("--")} <= flags
        load_config({"model": "any"}, [each for each in arguments if "=" in each])


@every_page
def test_every_snippet_is_valid(page):
    for text in blocks(page, "yaml"):
        load_config({"model": "any", **yaml.safe_load(text)})
    for text in blocks(page, "python"):
        compile(text, page.name, "exec")


@every_page
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
