import tracemalloc

import pytest

from greenroom.data import PromptStream
from greenroom.data.encoder import Encoder
from greenroom.errors import InputError
from greenroom.text import MIB

ROWS = ["", "x" * 9, *(f"row {place}" for place in range(10)), " \n"]
USABLE = list(range(2, 12))


def take(stream, count):
    return [stream.next().row for _ in range(count)]


@pytest.fixture
def prompts(prompts_of):
    return prompts_of(ROWS, max_prompt_tokens=8)


def test_each_pass_has_every_usable_row_once_in_a_new_order(prompts):
    stream = PromptStream(prompts, seed=0, shuffle=True)
    first, second = take(stream, 10), take(stream, 10)
    assert sorted(first) == sorted(second) == USABLE
    assert first != second
    assert first == take(PromptStream(prompts, 0, True), 10) != take(PromptStream(prompts, 1, True), 10)
    assert take(PromptStream(prompts, 0, shuffle=False), 20) == USABLE * 2


@pytest.mark.parametrize("done", [0, 3, 10, 24])
def test_the_place_alone_resumes_the_stream(prompts, done):
    unbroken, resumed = PromptStream(prompts, 5, True), PromptStream(prompts, 5, True)
    take(unbroken, done)
    resumed.place = unbroken.place
    assert take(resumed, 15) == take(unbroken, 15)


def test_rows_that_are_left_out_are_counted_and_named(prompts, caplog):
    assert prompts.describe().endswith("3 left out (2 empty, 1 over 8 tokens)")
    take(PromptStream(prompts, 0, False), 40)
    assert caplog.messages == [f"the list, row 0: the prompt is empty. Prompts left out so far: {n}." for n in (1, 10)]


def test_a_prompt_must_leave_room_for_one_token(read):
    assert read(["x" * 7, "x" * 8], context=8) == [("x" * 7, None), None]


def test_data_with_no_usable_row_is_refused(prompts_of):
    prompts = prompts_of(["long"] * 3, max_prompt_tokens=2)
    assert prompts.sample(4) == []
    with pytest.raises(InputError, match="has 4 tokens, over the limit of 2"):
        PromptStream(prompts, 0, True).next()


def test_a_large_file_is_neither_tokenized_nor_held(prompts_of, save, monkeypatch):
    path = save("rows.jsonl", [{"prompt": f"row {place}", "notes": "x" * 4000} for place in range(10_000)])
    encoded, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, prompt: encoded.append(prompt) or encode(self, prompt))
    tracemalloc.start()
    try:
        prompts = prompts_of(path)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2 * MIB and peak < 20 * MIB  # of 38
    assert prompts.describe().startswith("10,000 rows")
    assert prompts.task(9_999).prompt == "row 9999"
    assert len(encoded) < 300
