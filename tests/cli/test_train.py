import os
import signal
import subprocess
import sys
import time
from statistics import fmean

import psutil
import pytest
from runs.toy import lines, outcome, saved, toy_config, write_rows

from greenroom.cli import main
from greenroom.config import dump_config

REWARD = """
import os, time

def reward(response):
    print("a reward may print")
    if os.environ.get("STOP_AT") and len(open(os.environ["STOP_AT"]).readlines()) == 3:
        open(os.environ["STOP_AT"] + ".reached", "w").close()
        time.sleep(600)
    return len(response) / 8
"""


@pytest.fixture
def config(llama, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    overrides = f"data.train={write_rows(tmp_path / 'rows.jsonl')}", f"reward={tmp_path / 'reward.py'}:reward"
    (tmp_path / "config.yaml").write_text(dump_config(toy_config(llama, tmp_path / "run", *overrides)))
    return str(tmp_path / "config.yaml")


def train(*arguments):
    with pytest.raises(SystemExit) as end:
        main(["train", *arguments])
    return end.value.code


def test_progress_goes_to_standard_error_and_responses_to_standard_output(config, llama, capsys):
    assert train(config) == 0
    output = capsys.readouterr()
    assert output.err.count("step 6/6") == 1
    assert output.err.index(llama) < output.err.index("step 1/6")
    assert output.err.index("step 6/6") < output.err.index("The trained model is in")
    assert output.err.count("left  warm-up\n") == 2
    assert "Before (step" in output.out
    assert "After (step 6" in output.out
    assert "a reward may print" not in output.out


def test_the_same_command_resumes_and_a_spoiling_change_is_status_2(config, tmp_path, capsys):
    assert train(config, "steps=2") == 0
    assert train(config, "rollout.prompts=5") == 2
    assert "rollout.prompts from 2 to 5" in capsys.readouterr().err
    assert train(config) == 0
    assert capsys.readouterr().err.count("Resuming after step 2") == 1
    assert [metrics["step"] for metrics in lines(tmp_path / "run" / "metrics.jsonl")] == [1, 2, 3, 4, 5, 6]


def test_a_tiny_model_learns_a_toy_task(llama, tmp_path):
    """Each prompt asks for its own letter, so a policy that ignores the prompt can't earn more than a half."""
    (tmp_path / "task.py").write_text("def reward(response, answer):\n    return response.count(answer) / 4\n")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "1", "answer": "x"}, {"prompt": "2", "answer": "y"}])
    task = f"model={llama} data.train={rows} reward={tmp_path}/task.py:reward output_dir={tmp_path}/run steps=120"
    rollout = "rollout.prompts=4 rollout.samples=16 rollout.max_new_tokens=4 rollout.window=2"
    learning = "actor.lr=2e-3 actor.entropy_coef=0.05 critic.lr=3e-3 critic.epochs=2 advantage.lam=1"
    assert train(*task.split(), *rollout.split(), *learning.split()) == 0
    rewards = [episode["reward"] for episode in lines(tmp_path / "run" / "episodes.jsonl")]
    assert fmean(rewards[:100]) < 0.1
    assert fmean(rewards[-100:]) > 0.8


def test_ctrl_c_is_status_130(config, tmp_path):
    (tmp_path / "stop.py").write_text("import signal\ndef reward(response):\n    signal.raise_signal(signal.SIGINT)\n")
    assert train(config, f"reward={tmp_path / 'stop.py'}:reward") == 130


def test_sigterm_to_the_whole_job_saves_and_is_status_143(config, tmp_path):
    command = [sys.executable, "-m", "greenroom", "train", config, "scoring.workers=1"]
    environment = os.environ | {"STOP_AT": str(tmp_path / "run" / "metrics.jsonl")}
    with psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as job:
        while not (tmp_path / "run" / "metrics.jsonl.reached").exists():
            assert job.poll() is None, job.communicate()[1]
            time.sleep(0.05)
        for process in [*job.children(recursive=True), job]:  # as a scheduler does: to the workers too
            process.terminate()
        errors = job.communicate()[1]
    assert job.returncode == 128 + signal.SIGTERM, errors
    assert "Traceback" not in errors
    assert saved(tmp_path / "run") == ["step_2", "step_3"]
    assert train(config) == train(config, f"output_dir={tmp_path / 'unbroken'}") == 0
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


def test_the_commands_load_without_torch():
    check = "import sys, greenroom.cli.train, greenroom.cli.export, greenroom.trainer; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
