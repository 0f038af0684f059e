"""Any checkpoint as a critic: `inspect_critic` decides from its metadata, and `load_critic` reads its weights."""

from greenroom.models.critic.source import CriticSource, inspect_critic, load_critic
from greenroom.models.critic.value_model import ValueModel, head_name

__all__ = ["CriticSource", "ValueModel", "head_name", "inspect_critic", "load_critic"]
