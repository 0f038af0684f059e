"""NeMo RL's `ppo` block, accepted as other names for three keys."""

from typing import Any

from pydantic import BaseModel

from greenroom.config.section import Count, PositiveCount, Section
from greenroom.errors import InputError

ALIASES = {
    "ppo_epochs": ("actor", "epochs"),
    "critic_ppo_epochs": ("critic", "epochs"),
    "policy_training_start_step": ("critic", "warmup_steps"),
}


class _PpoNames(Section):
    ppo_epochs: PositiveCount = 1
    critic_ppo_epochs: PositiveCount | None = None
    policy_training_start_step: Count | None = None


class Aliases(Section):
    ppo: _PpoNames | None = None


def without_aliases(settings: dict[str, Any]) -> dict[str, Any]:
    """The same settings under Greenroom's own names. `null` agrees with anything, as it means "not set"."""
    settings = dict(settings)
    names = Aliases(ppo=settings.pop("ppo", None)).ppo
    for alias, value in (names.model_dump(exclude_unset=True) if names else {}).items():
        role, key = ALIASES[alias]
        block = settings.get(role) or {}
        if isinstance(block, BaseModel):
            block = block.model_dump(exclude_unset=True)
        if not isinstance(block, dict):
            continue  # The schema refuses it.
        if block.get(key) is None:
            settings[role] = {**block, key: value}
        elif value is not None and value != block[key]:
            raise InputError(
                f"ppo.{alias} ({value}) and {role}.{key} ({block[key]}) are one setting, and disagree: remove one"
            )
    return settings
