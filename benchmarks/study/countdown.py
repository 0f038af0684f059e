"""The study's task: count down from N to 1, a token a number, and stop. Only an exact count earns the reward."""

import json
import math
import random
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

LARGEST, MEDIAN = 250, 22
STOP, PAD = 0, LARGEST + 1  # every other id is its own number
# At these numbers the demonstrations usually skip the next one, so the taught model does so too, even when greedy.
FLAWED = frozenset(range(6, LARGEST, 9))
SKIP_CHANCE = 0.6

TRAINED_STARTS = [start for start in range(2, LARGEST + 1) if start % 4]
HELD_OUT_STARTS = [start for start in range(2, LARGEST + 1) if not start % 4]


def chance_of(start: int) -> float:
    """Starts are log-normal, up to a constant."""
    return math.exp(-(math.log(start / MEDIAN) ** 2) / 2) / start


def reward(prompt: str, response: str) -> float:
    return float(response.split() == [str(number) for number in range(int(prompt) - 1, 0, -1)])


def blank_model() -> LlamaForCausalLM:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": PAD + 1, "eos_token_id": STOP, "pad_token_id": PAD, "bos_token_id": None}
    return LlamaForCausalLM(LlamaConfig(**sizes, **ids, max_position_embeddings=512))


def prepare(folder: Path) -> None:
    """Write the prompts, and a model that has been taught from flawed demonstrations."""
    draw = random.Random(0)
    torch.manual_seed(0)
    model = blank_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=(updates := 600))
    for _ in range(updates):
        start = draw.randint(2, LARGEST)
        batch = _padded([_demonstration(max(start - draw.randrange(8), 2), draw) for _ in range(8)])
        model(batch, labels=batch.masked_fill(batch == PAD, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    starts = draw.choices(TRAINED_STARTS, list(map(chance_of, TRAINED_STARTS)), k=8192)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": str(start)}) + "\n" for start in starts))
    _tokenizer().save_pretrained(folder / "model")
    model.save_pretrained(folder / "model")


class Examiner:
    """The expected reward on held-out starts, exactly: there is one right response, so it is that one's probability."""

    def __init__(self) -> None:
        self._model = blank_model().eval()
        groups = [HELD_OUT_STARTS[first : first + 16] for first in range(0, len(HELD_OUT_STARTS), 16)]
        self._batches = [_padded([list(range(start, -1, -1)) for start in group]) for group in groups]
        chances = torch.tensor(list(map(chance_of, HELD_OUT_STARTS)))
        self._chances = chances / chances.sum()

    @torch.no_grad()
    def score(self, folder: Path) -> dict[str, float]:
        self._model.load_state_dict(load_file(folder / "model.safetensors"))
        sampled, greedy = [], []
        for batch in self._batches:
            logprobs, wanted = self._model(batch[:, :-1]).logits.log_softmax(-1), batch[:, 1:]
            sampled.append((logprobs.gather(2, wanted[..., None])[..., 0] * (wanted != PAD)).sum(1).exp())
            greedy.append(((logprobs.argmax(-1) == wanted) | (wanted == PAD)).all(1).float())
        return {"reward": float(torch.cat(sampled) @ self._chances), "greedy": float(torch.cat(greedy) @ self._chances)}


def _demonstration(start: int, draw: random.Random) -> list[int]:
    numbers = [start]
    while numbers[-1] != STOP:
        numbers.append(numbers[-1] - 1 - (numbers[-1] in FLAWED and draw.random() < SKIP_CHANCE))
    return numbers


def _padded(sequences: list[list[int]]) -> torch.Tensor:
    return pad_sequence([torch.tensor(each) for each in sequences], batch_first=True, padding_value=PAD)


def _tokenizer() -> PreTrainedTokenizerFast:
    words = ["<stop>", *map(str, range(1, LARGEST + 1)), "<pad>"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<stop>", pad_token="<pad>")
