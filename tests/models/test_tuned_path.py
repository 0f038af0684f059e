"""Packed rows and cached decoding, against transformers' eager forward on one sequence at a time."""

import math
import random
from itertools import combinations, pairwise

import pytest
import torch
from loops import WIDE, loop_for, relative_error, run
from tiny import FAMILIES, save_tiny, tiny_model

from greenroom.models import kernels
from greenroom.models.compiled.library import has_compiler
from greenroom.models.decoders import decoding
from greenroom.models.networks import Compute, PolicyNetwork
from greenroom.models.packing import Query, pack
from greenroom.models.probe import choose_path

TUNED = [family for family in FAMILIES if family != "lfm2"]
KERNELS = ["torch", *["onednn"] * kernels.has_onednn(), *["compiled"] * has_compiler()]
PLAIN_AND_BEST = sorted({"torch", KERNELS[-1]})
NEAR = {"atol": 1e-4, "rtol": 1e-4}


def network(family, row_tokens=512, dtype=torch.float32, kernel="torch", **changes):
    products, compiled = kernels.Products(kernel), kernel == "compiled"
    compute = Compute(torch.device("cpu"), dtype, products, row_tokens, kernel, compiled=compiled)
    policy = PolicyNetwork(tiny_model(family, **changes), compute)
    choose_path("actor", policy)
    return policy


def stock(family, **changes):
    model = tiny_model(family, **changes)
    model.set_attn_implementation("eager")
    return model


def forest(seed, longest):
    """Sequences that share prefixes at many depths, with a repeat and a prefix of another among them."""
    draw = random.Random(seed)
    sequences = [[draw.randrange(2, 50) for _ in range(longest)]]
    for _ in range(6):
        trunk = draw.choice(sequences)[: draw.randrange(longest - 2)]
        sequences.append(trunk + [draw.randrange(2, 50) for _ in range(draw.randint(2, longest - len(trunk)))])
    return [*sequences, sequences[0], sequences[0][: longest // 2]]


def assert_same_logprobs_and_gradients(policy, model, sequences):
    queries = [Query(each, range(len(each) // 3, len(each) - 1)) for each in sequences]
    found = {}
    for row in pack(queries, policy.compute.row_tokens):
        tokens = [queries[each.index].tokens[place + 1] for each in row.branches for place in each.wanted]
        logprobs, entropy = policy.logprobs(policy.features(row), torch.tensor(tokens), temperature=0.8)
        (logprobs.square().sum() + entropy.sum()).backward()
        parts = logprobs.split([len(each.wanted) for each in row.branches])
        found |= {each.index: part for each, part in zip(row.branches, parts, strict=True)}
    for index, query in enumerate(queries):
        tokens, first = torch.tensor(query.tokens), query.places[0]
        distribution = torch.distributions.Categorical(logits=model(tokens[None]).logits[0, first:-1] / 0.8)
        expected = distribution.log_prob(tokens[first + 1 :])
        (expected.square().sum() + distribution.entropy().sum()).backward()
        torch.testing.assert_close(found[index], expected, atol=5e-5, rtol=0)
    ours, theirs = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (policy.module, model))
    assert relative_error(ours, theirs) < 2e-5


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("longest", "row_tokens"), [(12, 512), (30, 20), (250, 512)])
@pytest.mark.parametrize("kernel", PLAIN_AND_BEST)
def test_logprobs_and_gradients_equal_the_stock_models(family, longest, row_tokens, kernel):
    policy = network(family, row_tokens, kernel=kernel)
    assert policy.tuned == (family in TUNED)
    assert_same_logprobs_and_gradients(policy, stock(family), forest(longest, longest))


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 300}), ("gemma2", {})])
@pytest.mark.parametrize("kernel", PLAIN_AND_BEST)
def test_long_sequences_equal_the_stock_models(family, changes, kernel):
    changes = {**changes, "max_position_embeddings": 700}
    policy = network(family, 2048, kernel=kernel, **changes)
    assert policy.tuned
    assert_same_logprobs_and_gradients(policy, stock(family, **changes), forest(1, 700)[:4])


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"hidden_size": 256, "intermediate_size": 320, "mlp_bias": True}), ("gpt2", {"n_embd": 256})],
)
@pytest.mark.parametrize("kernel", KERNELS[1:])
def test_wide_layers_which_take_the_fast_kernels_equal_the_stock_models(family, changes, kernel):
    changes = {**changes, "initializer_range": 0.03, "vocab_size": 300}
    policy = network(family, kernel=kernel, **changes)
    assert policy.tuned  # so its decoding passed the start-up comparison
    assert_same_logprobs_and_gradients(policy, stock(family, **changes), forest(0, 120))


ODD_LLAMAS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1, "head_dim": 6}),
    ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}, "num_key_value_heads": 4}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    ("qwen3", {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 0, "rms_norm_eps": 0.1}),
]


def scrambled(model):
    """Norms start as ones and biases as zeros, which would hide their being left out."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn(parameter.shape, generator=generator) / 4
    return model


@pytest.mark.parametrize(("family", "changes"), ODD_LLAMAS)
@pytest.mark.parametrize("kernel", PLAIN_AND_BEST)
def test_our_llama_layer_equals_the_stock_one_with_any_option(family, changes, kernel):
    policy = network(family, 60, kernel=kernel, **changes)
    assert policy.runs_as_llama
    scrambled(policy.module)
    assert_same_logprobs_and_gradients(policy, scrambled(stock(family, **changes)), forest(0, 70))


@pytest.mark.parametrize(("family", "changes"), [*((each, {}) for each in FAMILIES), *ODD_LLAMAS])
@pytest.mark.parametrize("kernel", PLAIN_AND_BEST)
@torch.no_grad()
def test_decoding_equals_the_stock_model_as_sequences_come_and_go(family, changes, kernel):
    policy, model = network(family, 16, kernel=kernel, **changes), scrambled(stock(family, **changes))
    assert policy.tuned == (family in TUNED)
    scrambled(policy.module)
    draw = random.Random(0)
    waiting, live = [each for index, each in enumerate(forest(0, 12)) for _ in range(3 if index < 2 else 1)], []
    with decoding(policy, slots=4, capacity=40) as decoder:
        for turn in range(22):
            logits = [decoder.extend([each[-1] for each in live])] if live else []
            if admitted := waiting[: 4 - len(live)]:
                logits.append(decoder.admit(admitted))
                waiting, live = waiting[len(admitted) :], live + admitted
            expected = torch.stack([model(torch.tensor([each])).logits[0, -1] for each in live])
            torch.testing.assert_close(torch.cat(logits).log_softmax(-1), expected.log_softmax(-1), atol=2e-5, rtol=0)
            kept = draw.sample(range(len(live)), max(len(live) - turn % 2, 1))
            decoder.keep(kept)
            live = [[*live[slot], draw.randrange(2, 50)] for slot in kept]
    assert not waiting


@pytest.mark.parametrize("seed", range(30))
def test_a_row_holds_each_distinct_prefix_once_and_keeps_its_budget(seed):
    sequences, budget = forest(seed, 15), random.Random(seed).choice([5, 20, 40, 1000])
    rows = list(pack([Query(each, [len(each) - 1]) for each in sequences], budget))
    assert sorted(branch.index for row in rows for branch in row.branches) == list(range(len(sequences)))
    for row in rows:
        held = [sequences[branch.index] for branch in row.branches]
        assert [[row.tokens[place] for place in branch.path] for branch in row.branches] == held
        assert len(row) == len({tuple(each[:end]) for each in held for end in range(1, len(each) + 1)})
        assert len(row) <= max(budget, *map(len, held))


@pytest.mark.parametrize("seed", range(30))
def test_no_other_cuts_between_rows_cost_less(seed):
    sequences, budget = sorted(forest(seed, 15)), random.Random(seed).choice([8, 16, 24, 32])

    def cost(rows):
        sizes = [len({tuple(each[:end]) for each in row for end in range(1, len(each) + 1)}) for row in rows]
        fit = all(size <= max(budget, len(row[0])) for size, row in zip(sizes, rows, strict=True))
        return sum(sizes) + len(rows) * budget / 8 if fit else math.inf

    inner = range(1, len(sequences))
    ways = ([0, *cuts, None] for count in range(len(sequences)) for cuts in combinations(inner, count))
    rows = pack([Query(each, [len(each) - 1]) for each in sequences], budget)
    found = cost([[sequences[branch.index] for branch in row.branches] for row in rows])
    assert found == min(cost([sequences[first:end] for first, end in pairwise(way)]) for way in ways) < math.inf


@pytest.mark.parametrize("pad", [None, 0, 7])
@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_learn_as_the_stock_ones_do_whichever_token_is_for_padding(pad, tied):
    changes = {"pad_token_id": pad, "tie_word_embeddings": tied}
    policy, model = network("llama", 8, **changes), stock("llama", **changes)
    assert_same_logprobs_and_gradients(policy, model, [[7, 0, 7, 3, 7, 0, 5], [0, 7, 3, 3, 9, 9]])
    torch.testing.assert_close(*(each.get_input_embeddings().weight.grad for each in (policy.module, model)), **NEAR)


UNTUNED = {
    "conv layers": ("lfm2", {}),
    "RoPE changes with length": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "sliding window through a mask": ("llama", {"sliding_window": 100}),
    "packed rows give other results": ("llama", {"logit_scale": 3.0}),  # a key that this family doesn't read
}


@pytest.mark.parametrize("reason", UNTUNED)
def test_what_the_tuned_path_cannot_match_takes_the_stock_one_with_a_notice(reason, caplog):
    family, changes = UNTUNED[reason]
    assert not network(family, **changes).tuned
    assert "stock forward" in caplog.text and reason in caplog.text


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "gap"), [("fp32", 1e-5), ("bf16", 0.03)])
def test_each_family_trains(family, dtype, gap, tmp_path):
    loop = loop_for(save_tiny(tmp_path, family), {"dtype": dtype, "rollout.window": 5, "critic.warmup_steps": 0})
    assert loop.actor.network.tuned == loop.critic.network.tuned == (family in TUNED)
    assert all(report.metrics["actor/logprob_gap"] < gap for report in run(loop, 2))


@pytest.mark.parametrize(("dtype", "gap"), [("fp32", 1e-5), ("bf16", 0.03), ("fp16", 0.01)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_wide_layers_train_in_any_type_with_any_kernel(dtype, gap, kernel, tmp_path):
    settings = {"dtype": dtype, "compute.kernels": kernel, "compute.decode_kernels": kernel, "rollout.prompts": 1}
    [report] = run(loop_for(save_tiny(tmp_path, **WIDE), settings), 1)
    assert report.metrics["actor/logprob_gap"] < gap


def test_bf16_is_not_blinded_by_an_offset_in_the_logits():
    exact, half = (network("llama", dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    features = torch.randn(8, 32) + 1
    for policy in (exact, half):
        policy.module.lm_head.weight.data -= 3  # logits near -100, as GPT-2 has
    tokens, expected = torch.arange(8), exact.module.lm_head(features).log_softmax(-1)
    assert (half.frozen_head()(features).log_softmax(-1) - expected).abs().max() < 0.02
    assert (half.logprobs(features, tokens, 1.0)[0] - expected[tokens, tokens]).abs().max() < 0.02
