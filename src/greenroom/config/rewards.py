"""The `reward` key and the `scoring` block."""

from typing import Any

from greenroom.config.section import Section

RewardSetting = str | dict[str, Any] | list[str | dict[str, Any]]


class ScoringConfig(Section):
    pass
