"""The critic reads the policy's token ids as they are, so each id must mean the same to both."""

import hashlib
import json
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from greenroom.errors import InputError
from greenroom.models.formats.checkpoint import refusing
from greenroom.models.formats.files import fetch, has_file

Vocabulary = dict[int, str]

# A saved critic's config holds a digest of its policy's vocabulary, which stands in for tokenizer files.
DIGEST = "greenroom_vocabulary"
UNKNOWN = "unknown"


def read_vocabulary(*sources: str) -> Vocabulary | None:
    """The tokens of the first source that has a tokenizer."""
    for source in dict.fromkeys(sources):
        with refusing(f"the tokenizer of {source} can't be read"):
            if has_file(source, "tokenizer.json"):
                tokenizer = Tokenizer.from_file(str(fetch(source, "tokenizer.json")))
            elif any(has_file(source, file) for file in ("vocab.json", "tokenizer.model")):
                tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            else:
                continue
            return {index: token for token, index in tokenizer.get_vocab().items()}
    return None


def digest(vocabulary: Vocabulary) -> str:
    return hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest()[:16]


def check_vocabulary(
    names: tuple[str, str], configs: tuple[Any, Any], critic: Vocabulary | None, policy: Vocabulary | None
) -> None:
    """Refuse another vocabulary, by the best evidence that there is. Each pair is the critic's, then the policy's."""
    rows, policy_rows = (config.get_text_config().vocab_size for config in configs)
    recorded = getattr(configs[0], DIGEST, None)
    if policy and recorded == digest(policy):
        return
    if policy and critic:
        difference = _first_difference(critic, policy, rows, policy_rows)
    elif policy and recorded not in (None, UNKNOWN):
        difference = "it was trained with another tokenizer"
    elif rows == policy_rows or (recorded and rows > policy_rows):
        return
    else:
        difference = f"it has {rows} tokens and the policy has {policy_rows}, and there is no tokenizer to compare"
    if difference:
        raise InputError(
            f"the critic {names[0]} has another vocabulary than the policy {names[1]}: {difference}. "
            "The critic reads the policy's token ids, so choose a critic.model with the same tokenizer."
        )


def _first_difference(critic: Vocabulary, policy: Vocabulary, rows: int, policy_rows: int) -> str | None:
    """Either side may have put tokens in spare rows, as reward models and chat models do."""
    for index, token in sorted(policy.items()):
        if index < policy_rows and (index >= rows or critic.get(index, token) != token):
            meaning = repr(critic[index]) if index < rows else "nothing"
            return f"id {index} is {meaning} to the critic and {token!r} to the policy"
    return None
