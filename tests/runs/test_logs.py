import json
import math
import random

import pytest

from greenroom.runs.display import before_and_after
from greenroom.runs.logs import Log, episode_record
from greenroom.types import Episode, Status, Task

HOSTILE = "\x1b[2J[bold]\u2028\u202e\r\ud800"


@pytest.mark.parametrize("seed", range(20))
def test_cutting_back_keeps_exactly_the_whole_lines_up_to_the_step(tmp_path, seed):
    rng, log = random.Random(seed), Log(tmp_path / "log.jsonl")
    steps = sorted(rng.randint(1, 6) for _ in range(rng.randint(0, 12)))
    records = [{"step": step, "text": "x\n" * rng.choice([0, 5, 30_000, 90_000])} for step in steps]
    log.append(records)
    with log.path.open("ab") as stream:
        stream.write(rng.choice([b"", b'{"step": 1}', b'{"ste', b"\0" * 5000, b"\0\0\xff}\n", b"\n", b"3\n"]))
    assert list(reversed(log)) == records[::-1]

    step = rng.randint(0, 6)
    log.cut_back(step)
    assert log.path.read_text() == "".join(json.dumps(record) + "\n" for record in records if record["step"] <= step)


def test_an_episode_is_logged_as_strict_and_harmless_json(tmp_path):
    task = Task(row=7, prompt=[{"role": "user", "content": "hi"}], text="hi", ids=(4, 5))
    episode = Episode(3, 0, task, [4, 5, 6, 9, 7], [2, 4], [1, 2], [-1.0, -2.0], [0.0, 0.0], response=HOSTILE)
    episode.values, episode.advantages, episode.status = [0.5, math.nan], [math.inf, 0.25], Status.FAILED
    log = Log(tmp_path / "log.jsonl")
    log.append([episode_record(episode, step=2, tokens=True)])
    assert log.path.read_text().rstrip("\n").isprintable()
    assert json.loads(log.path.read_text()) == {
        "id": 3,
        "step": 2,
        "row": 7,
        "prompt": [{"role": "user", "content": "hi"}],
        "response": HOSTILE,
        "reward": None,
        "end": "failed",
        "prompt_ids": [4, 5],
        "token_ids": [6, 7],
        "steps": [1, 2],
        "logprobs": [-1.0, -2.0],
        "values": [0.5, None],
        "advantages": [None, 0.25],
    }


def test_responses_from_the_first_and_last_steps_are_shown_as_text(tmp_path):
    log = Log(tmp_path / "log.jsonl")
    log.append([])
    assert before_and_after(log) == []
    responses = [(1, None, "failed"), (2, 0.0, "early"), (3, 0.5, "middle"), (4, 1.0, HOSTILE + "\n" + "x" * 9000)]
    prompt = [{"role": "user", "content": "hi"}]
    log.append({"step": s, "row": 0, "prompt": prompt, "reward": r, "response": text} for s, r, text in responses)
    shown = before_and_after(log)
    assert all(line.isprintable() and len(line) < 400 for line in shown)
    assert shown[1:4] == ["Before (step 2, reward 0)", "  prompt:   hi", "  response: early"]
    assert shown[5] == "After (step 4, reward 1)"
    assert shown[7].startswith(r"  response: \x1b[2J[bold]")
