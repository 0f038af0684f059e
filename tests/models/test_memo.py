"""The sampler's products, used again in training, against a run that computes them twice."""

import random

import pytest
import torch
from loops import COMPILED, WIDE, flat, loop_for, plan_for, relative_error, run, watch_gradients
from tiny import save_tiny

from greenroom.models import kernels
from greenroom.models.compiled import llama_layer
from greenroom.models.memo import LEAST_SHARE, Memo, afresh
from greenroom.models.packing import tree
from greenroom.plan import hardware


def prefixes(row):
    """What each place's output depends on."""
    found = {}
    for branch in row.branches:
        for length, place in enumerate(branch.path, 1):
            found[place] = tuple(row.tokens[each] for each in branch.path[:length])
    return [found[place] for place in range(len(row))]


@pytest.mark.parametrize("seed", range(20))
def test_just_the_tokens_with_the_same_past_are_recalled(seed, monkeypatch):
    monkeypatch.setattr("greenroom.models.memo.LEAST_SHARE", 0)
    draw, memo, layer = random.Random(seed), Memo(), torch.nn.Identity()
    first, other, second = (
        tree([[draw.randrange(3) for _ in range(draw.randint(1, 6))] for _ in range(draw.randint(1, 8))])
        for _ in range(3)
    )
    memo.writing(first)(layer, torch.arange(len(first))[:, None], lambda places: places + 100)
    memo.writing(other)(layer, torch.arange(len(other))[:, None], lambda places: places + 200)
    recall, places, known = memo.reading(second), torch.arange(len(second))[:, None], prefixes(first)
    expected = [100 + known.index(each) if each in known else -place for place, each in enumerate(prefixes(second))]
    assert recall(layer, places, torch.neg).flatten().tolist() == expected
    assert torch.equal(recall(layer, places, torch.neg), -places)  # it is used up


@pytest.mark.parametrize("known", [0, 10, 24, 25, 60, 100])
def test_a_row_that_it_knows_little_of_is_computed_whole(known):
    memo = Memo()
    memo.writing(tree([[1] * known + [2]]))
    assert (memo.reading(tree([[1] * 100])) is afresh) == (known < 100 * LEAST_SHARE)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen2", {"rollout.window": 4}),
        ("qwen3", COMPILED | {"rollout.window": 4}),
        ("llama", {"actor.epochs": 2, "actor.minibatches": 2}),
        ("llama", {"compute.micro_batch_tokens": 24}),
        ("llama", {"critic.warmup_steps": 2}),
        ("llama", {"actor.lora": {"rank": 2}, "critic.lora": {"rank": 2}}),
    ],
)
def test_a_run_learns_the_same_from_fewer_products(family, settings, tmp_path, monkeypatch):
    model = save_tiny(tmp_path, family, **WIDE)
    linear, rows = kernels.Products.linear, []
    monkeypatch.setattr(kernels.Products, "linear", lambda *each: rows.append(len(each[1])) or linear(*each))
    monkeypatch.setattr(llama_layer, "has_adapter", lambda _: True)  # or products in C would go uncounted

    def learnt(memo):
        loop = loop_for(model, {"critic.warmup_steps": 0, "compute.memo": memo} | settings)
        gradients = watch_gradients(loop.actor)
        rows.clear()
        run(loop)
        return gradients, sum(rows)

    found, fewer = learnt(memo=True)
    expected, more = learnt(memo=False)
    assert fewer < more
    assert max(relative_error(flat(one), flat(other)) for one, other in zip(found, expected, strict=True)) < 1e-4


@pytest.mark.parametrize(
    ("settings", "always"),
    [
        ({}, False),
        ({"compute.micro_batch_tokens": 20}, False),
        ({"rollout.window": 8, "advantage.edge_tokens": 5, "rollout.samples": 16}, True),
        ({"rollout.window": 10, "advantage.cut": "drop", "rollout.samples": 16}, True),
        ({"rollout.window": 12, "advantage.cut": "drop", "actor.minibatches": 3}, False),
    ],
)
def test_it_waits_for_the_critic_just_if_the_actor_will_read_it(llama, monkeypatch, settings, always):
    rollout = {"steps": 12, "rollout.prompts": 1, "rollout.samples": 5, "rollout.max_new_tokens": 20}
    read, recalls = Memo._read, []
    monkeypatch.setattr(Memo, "_read", lambda *each: recalls.append(True) or read(*each))

    def steps(expects):
        """For each, whether the critic worked beside a memo, and whether the actor then read one."""
        loop, held = loop_for(llama, {"critic.warmup_steps": 0, "actor.lr": 1e-12} | rollout | settings), []
        network, appraise = loop.actor.network, loop.critic.appraise_and_fit
        loop.critic.appraise_and_fit = lambda *each: held.append(network._memo is not None) or appraise(*each)
        if not expects:
            loop.actor.expect = lambda *_: None
        for step in range(1, 13):
            recalls.clear()
            loop.step(step)
            yield held.pop(), bool(recalls)

    useful = [was_read for _, was_read in steps(expects=False)]
    assert list(steps(expects=True)) == [(each, each) for each in useful]
    assert any(useful) and all(useful) == always


def test_a_step_that_fails_leaves_nothing_for_other_weights(llama, monkeypatch):
    loop, held = loop_for(llama, {"critic.warmup_steps": 0}), []

    def interrupted(*_):
        held.append(len(loop.actor.network._memo._outputs))
        raise KeyboardInterrupt

    monkeypatch.setattr(loop.critic, "appraise_and_fit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        loop.step(1)
    assert held[0] > 0 and loop.actor.network._memo is None


@pytest.mark.parametrize(
    "settings", [{"actor.lora": {"rank": 2}}, {"compute.memo": False}, {"rollout.lag": 1}, {"compute.forward": "stock"}]
)
def test_it_is_not_planned_where_it_is_of_no_use_or_not_wanted(llama, settings):
    assert plan_for(llama).compute.memo and not plan_for(llama, settings).compute.memo


def test_the_plan_counts_it_and_gives_it_up_where_memory_is_short(llama, monkeypatch):
    budgets = {"compute.micro_batch_tokens": 256, "compute.cache_gib": 0.5}
    roomy = plan_for(llama, budgets)
    monkeypatch.setattr(hardware, "total_memory", lambda *_: int(roomy.memory_gib * 2**30))
    tight = plan_for(llama, budgets)
    assert roomy.compute.memo and not tight.compute.memo and tight.memory_gib < roomy.memory_gib
    assert roomy.config.compute.memo is True and tight.config.compute.memo is False  # so a resume can tell
    assert plan_for(llama, budgets | {"compute.memo": True}).compute.memo
