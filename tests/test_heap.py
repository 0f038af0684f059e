"""The pages that a run fetches, keeps and gives back."""

import platform
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil
import pytest
from loops import PROMPTS, flat, loop_for, run, settings_for, spelling, watch_gradients
from tiny import save_tiny, tiny_model, tiny_tokenizer

from greenroom import Trainer
from greenroom.build import evaluate_model, heap
from greenroom.config import load_config


@pytest.fixture
def fetched(monkeypatch):
    """The bytes that each build asks for."""
    asked = []
    monkeypatch.setattr(heap, "_share_of_top", lambda needed: asked.append(needed) or 0)
    return asked


HEAP = """
import mmap, resource, runpy, sys, psutil
heap, MIB = runpy.run_path(sys.argv[1]), 2**20
if sys.argv[2] != "none":
    resource.setrlimit(getattr(resource, sys.argv[2]), (1024 * MIB, resource.RLIM_INFINITY))
with heap["loading"](800 * MIB):
    pass
mmap.mmap(-1, 500 * MIB, mmap.MAP_PRIVATE).close()  # what is reserved must not use up a limit
blocks = [b"x" * (20 * MIB) for _ in range(10)]
del blocks
kept = psutil.Process().memory_info().rss
heap["release"]()
assert psutil.Process().memory_info().rss < 100 * MIB < kept
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the heap is left alone elsewhere")
@pytest.mark.parametrize("limit", ["none", "RLIMIT_AS", "RLIMIT_DATA"])
def test_freed_memory_is_kept_only_while_a_run_lasts(limit):
    script = [sys.executable, "-c", HEAP, heap.__file__, limit]
    done = subprocess.run(script, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


FETCHED = """
import resource, runpy, sys, threading, psutil
heap, MIB, process = runpy.run_path(sys.argv[1]), 2**20, psutil.Process()
def load():
    with heap["loading"](800 * MIB, 200 * MIB, threads=3):
        written = [bytes([number]) * MIB for number in range(100)]  # while their pages are being fetched
    loaded = process.memory_info().rss
    assert all(each.count(number) == MIB for number, each in enumerate(written))
    written += [b"x" * MIB for _ in range(90)]
    print(loaded // MIB, process.memory_info().rss // MIB)
load() if sys.argv[2] == "main" else threading.Thread(target=load).start()
"""


@pytest.mark.parametrize("thread", ["main", "another"])
def test_the_pages_fetched_while_loading_are_those_that_the_run_uses(thread):
    linux = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if not heap._usage() or not heap._address_space_is_free() or linux < (5, 14):
        pytest.skip("nothing is fetched here")
    done = subprocess.run([sys.executable, "-c", FETCHED, heap.__file__, thread], capture_output=True, check=True)
    loaded, later = map(int, done.stdout.split())
    assert (loaded >= 200) == (thread == "main") and later < 240


@pytest.mark.parametrize(
    "settings",
    [{}, {"actor.kl_coef": 0.1}, {"advantage.estimator": "grpo"}, {"actor.lora": {"rank": 2}, "actor.kl_coef": 0.1}],
)
def test_a_run_holds_all_that_is_fetched_for_it(tmp_path, fetched, settings):
    tiny_model(vocab_size=1000).bfloat16().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    loop = loop_for(str(tmp_path), {"critic.warmup_steps": 0, "steps": 1} | settings)
    gradients = watch_gradients(loop.actor)
    run(loop)
    roles = filter(None, (loop.actor, loop.critic, loop.reference))
    tensors = {each.data_ptr(): each.nbytes for role in roles for each in role.tensors()}
    for name, moment in (each for role in loop.roles.values() for each in role.state()[0].items()):
        if "embed_tokens" in name:  # these have pages of their own
            del tensors[moment.data_ptr()]
    assert fetched == [pytest.approx(sum(tensors.values()) + flat(gradients[0]).nbytes, rel=0.01)]


def test_nothing_is_fetched_where_the_main_thread_may_never_train_the_actor(llama, fetched, tmp_path):
    loop_for(llama, {"rollout.lag": 1})
    loop_for(llama, {"critic.warmup_steps": 4})
    (tmp_path / "eval.jsonl").write_text('{"prompt": "1+1", "answer": "2"}')
    evaluate_model(load_config(settings_for(llama, {"data.eval": str(tmp_path / "eval.jsonl"), "reward": "math"})))
    assert fetched == [0, 0, 0]


def test_a_failure_while_loading_does_not_wait_for_the_rest_of_the_pages(monkeypatch):
    pieces = []
    monkeypatch.setattr(heap, "_reserve", lambda peak: range(peak))
    monkeypatch.setattr(heap, "_share_of_top", lambda needed: needed)
    monkeypatch.setattr(heap, "_advise", lambda *piece: pieces.append(piece) or time.sleep(0.05))
    with pytest.raises(KeyboardInterrupt), heap.loading(2**30, 2**30):
        raise KeyboardInterrupt
    heap.release()
    assert len(pieces) < 2**30 // heap._PIECE


def resident_during_and_after_two_runs(folder):
    model = save_tiny(folder / "model", hidden_size=512, intermediate_size=4096, num_hidden_layers=3)  # 83 MiB
    plain = {"compute.kernels": "torch", "compute.decode_kernels": "torch", "rollout.max_new_tokens": 2}
    settings, found = plain | {"critic.warmup_steps": 0, "checkpoint.every": None}, []
    for name in ("first", "second"):
        trainer = Trainer(
            load_config(settings_for(model, settings | {"output_dir": str(folder / name)})), spelling, PROMPTS
        )
        trainer.step()
        found.append(psutil.Process().memory_info().rss // 2**20)
        trainer._release()  # with no checkpoint, which would only take time
        found.append(psutil.Process().memory_info().rss // 2**20)
    return found


@pytest.mark.skipif(not heap._usage(), reason="needs glibc 2.33")
def test_a_closed_trainer_gives_its_models_back_and_the_next_one_needs_no_more(tmp_path):
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        first, between, second, after = fresh.submit(resident_during_and_after_two_runs, tmp_path).result()
    assert max(between, after) < first - 6 * 83 and second < first + 60  # two roles' weights and moments


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
@pytest.mark.parametrize("share", [0.5, 0.95, 3])
def test_a_heap_of_any_size_gets_huge_pages(share):
    if not heap._address_space_is_free() or not heap._glibc():
        pytest.skip("nothing is reserved here")
    script = f"""
import runpy, psutil
with runpy.run_path({heap.__file__!r})["loading"](int({share} * psutil.virtual_memory().total)):
    pass
assert " hg" in open("/proc/self/smaps").read()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
