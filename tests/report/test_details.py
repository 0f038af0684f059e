import random
import shutil

import pytest
from runs.toy import lines, run_toy
from tiny import tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from greenroom.runs.details import step_details, token_texts
from greenroom.runs.logs import Log
from greenroom.types import Episode, Status, Task


def tokenizer_of(alphabet, splitter, decoder):
    backend = Tokenizer(models.BPE({letter: id for id, letter in enumerate(sorted(alphabet))}, merges=[]))
    backend.pre_tokenizer, backend.decoder = splitter, decoder
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("seed", range(10))
def test_the_texts_of_tokens_add_up_to_the_response(seed):
    letters, rng = "ab \né世🙂", random.Random(seed)
    by_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    drops_first_space = pre_tokenizers.Metaspace(), decoders.Metaspace()
    prompt, response = "a" + rng.choice(letters), "".join(rng.choices(letters, k=30))
    for tokenizer in (
        tokenizer_of(pre_tokenizers.ByteLevel.alphabet(), *by_bytes),
        tokenizer_of(letters + "▁", *drops_first_space),
    ):
        tokens, start = tokenizer.encode(prompt + response), len(tokenizer.encode(prompt))
        texts = list(token_texts(tokens, start, tokenizer))
        assert (len(texts), "".join(texts)) == (len(tokens) - start, response)


def test_observations_are_context_and_forecasts_meet_discounted_returns():
    tokenizer = tiny_tokenizer()
    episode = Episode(0, 0, Task(0, "q", "q", tuple(tokenizer.encode("q"))), tokenizer.encode("q"))
    episode.act(tokenizer.encode("x"), [-1.0], step=1)
    episode.tokens += tokenizer.encode("no")
    episode.act(tokenizer.encode("y"), [-2.0], step=2)
    episode.rewards[-1], episode.values, episode.status = 1.0, [0.1, 0.2], Status.STOPPED
    details = step_details([episode], 2, tokenizer, gamma=0.5)
    assert (details["episodes"][0]["texts"], details["episodes"][0]["observations"]) == (["x", "y"], {1: "no"})
    assert details["forecasts"] == [[0.1, 0.5], [0.2, 1.0]]


def test_each_step_details_its_best_and_its_worst_episode(toy_run):
    episodes = lines(toy_run / "episodes.jsonl")
    for details in lines(toy_run / "details.jsonl"):
        rewards = sorted((each["reward"] for each in episodes if each["step"] == details["step"]), reverse=True)
        shown = [each["reward"] for each in details["episodes"]]
        assert (len(shown), shown[:1], shown[-1:]) == (min(len(rewards), 3), rewards[:1], rewards[-1:])


def test_a_resumed_run_has_the_details_of_an_unbroken_one(llama, toy_run, tmp_path):
    run_toy(llama, tmp_path, until=4)
    shutil.rmtree(tmp_path / "checkpoints" / "step_4")
    with (tmp_path / "details.jsonl").open("a") as stream:
        stream.write('{"step": 5, "torn')
    run_toy(llama, tmp_path)
    assert (tmp_path / "details.jsonl").read_bytes() == (toy_run / "details.jsonl").read_bytes()


@pytest.mark.parametrize("seed", range(20))
def test_a_spread_has_the_first_and_last_records_and_none_twice(tmp_path, seed):
    rng, log = random.Random(seed), Log(tmp_path / "log.jsonl")
    records = [{"step": step, "text": "x" * rng.choice([0, 50, 5000])} for step in range(rng.choice([0, 1, 5, 80]))]
    log.append(records)
    with log.path.open("ab") as stream:
        stream.write(rng.choice([b"", b'{"ste']))
    spread = log.spread(10)
    assert spread == [record for record in records if record in spread]
    assert (spread[:1], spread[-1:]) == (records[:1], records[-1:])
    assert len(spread) <= 10 and (len(records) < 80 or len(spread) >= 8)
