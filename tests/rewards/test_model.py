import json
import random

import pytest
import torch
from tiny import ALPHABET, tiny_config, tiny_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification

from greenroom.errors import InputError

CHAT = [{"role": "system", "content": "be kind"}, {"role": "user", "content": "hi"}]
LABELS = {0: "BAD", 1: "Fair", 2: "GOOD"}


def encoder(family, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    return AutoConfig.for_model(family, vocab_size=64, initializer_range=0.3, **sizes, **changes)


def save_judge(folder, config, chat=False):
    """A reward model whose ids differ from the policy's. Returns what gives its outputs for one text, unpadded."""
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    tokenizer = tiny_tokenizer(chat, ALPHABET[::-1])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return lambda text, last=1000: model(torch.tensor([tokenizer.encode(text)[-last:]])).logits[0].detach()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "config",
    [
        tiny_config("llama", num_labels=1),
        tiny_config("gpt2", num_labels=1, pad_token_id=None),
        encoder("bert", num_labels=1),
    ],
    ids=["decoder", "no pad id", "encoder"],
)
def test_a_score_is_the_one_that_the_model_gives_the_text_alone(tmp_path, scorer, ended, totals, config, device):
    direct, generator = save_judge(tmp_path, config), random.Random(0)
    responses = ["".join(generator.choices(ALPHABET, k=generator.randint(0, 40))) for _ in range(24)]
    responses += ["<pad>", "<eos>"]
    expected = [direct("say:" + response).item() for response in responses]
    scoring = scorer({"model": str(tmp_path)}, device=device)
    assert totals(scoring, [ended(response) for response in responses]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("pad", [0, 1, None], ids=["own pad", "pad is eos", "no pad"])
def test_the_models_own_chat_template_frames_the_text(tmp_path, scorer, ended, totals, pad):
    direct = save_judge(tmp_path, tiny_config(num_labels=1, pad_token_id=pad), chat=True)
    texts = [
        "<turn>user:say:<eos><turn>assistant:a longer reply<eos>",
        "<turn>system:be kind<eos><turn>user:hi<eos><turn>assistant:no<eos>",
    ]
    scores = totals(scorer({"model": str(tmp_path)}), [ended("a longer reply"), ended("no", prompt=CHAT)])
    assert scores == pytest.approx([direct(text).item() for text in texts], abs=1e-5)


def test_the_policys_chat_template_never_reaches_the_model(tmp_path, scorer, ended, totals):
    direct = save_judge(tmp_path, tiny_config(num_labels=1))
    scores = totals(scorer({"model": str(tmp_path)}), [ended("no", prompt=CHAT)])
    assert scores == pytest.approx([direct("be kind\n\nhi\n\nno").item()], abs=1e-5)


@pytest.mark.parametrize(("family", "room"), [("bert", 16), ("roberta", 14)])
def test_text_that_is_too_long_keeps_its_end(tmp_path, scorer, ended, totals, family, room):
    direct = save_judge(tmp_path, encoder(family, num_labels=1, max_position_embeddings=16))
    scores = totals(scorer({"model": str(tmp_path)}), [ended(ALPHABET)])
    assert scores == pytest.approx([direct(ALPHABET, last=room).item()], abs=1e-5)


@pytest.mark.parametrize(
    ("label", "problem", "probability"),
    [
        ("GOOD", None, lambda logits: logits.softmax(0)[2]),
        ("fair", None, lambda logits: logits.softmax(0)[1]),
        (0, None, lambda logits: logits.softmax(0)[0]),
        ("GOOD", "multi_label_classification", lambda logits: logits.sigmoid()[2]),
    ],
)
def test_a_classifier_gives_its_labels_probability(tmp_path, scorer, ended, totals, label, problem, probability):
    direct = save_judge(tmp_path, encoder("bert", id2label=LABELS, problem_type=problem))
    scores = totals(scorer({"model": str(tmp_path), "label": label}), [ended("fine")])
    assert scores == pytest.approx([probability(direct("say:fine")).item()], abs=1e-6)


@pytest.mark.parametrize(
    ("labels", "label", "message"),
    [(LABELS, None, "one of BAD, Fair, GOOD"), (LABELS, "great", "no label 'great'"), ({0: "A"}, "A", "one score")],
)
def test_a_label_that_does_not_fit_is_refused_from_the_config_alone(tmp_path, find, labels, label, message):
    encoder("bert", id2label=labels).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        find({"model": str(tmp_path), "label": label})


def test_a_checkpoint_with_no_trained_head_is_refused_whatever_its_config_claims(tmp_path, llama, find, scorer):
    with pytest.raises(InputError, match=r"LlamaForCausalLM.*no trained scoring head"):
        find({"model": llama})
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1)).model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": None}))
    with pytest.raises(InputError, match=r"lacks score.weight.*no trained scoring head"):
        scorer({"model": str(tmp_path)})


def test_memory_is_estimated_without_weights(tmp_path, find):
    config = tiny_config(num_labels=1)
    config.save_pretrained(tmp_path)
    parameters = AutoModelForSequenceClassification.from_config(config).parameters()
    assert find({"model": str(tmp_path)}).model_bytes == sum(one.nbytes for one in parameters)
