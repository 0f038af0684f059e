"""The engine that samples."""

from greenroom.build.roles import owned
from greenroom.learner.actor import Actor
from greenroom.models.kernels import linear_layers
from greenroom.models.loading import load_policy, stop_ids
from greenroom.models.networks import PolicyNetwork
from greenroom.models.probe import choose_path
from greenroom.plan import Plan
from greenroom.rollout.embedded import EmbeddedEngine
from greenroom.rollout.engine import Engine, StopRule
from greenroom.world import World


def build_engine(plan: Plan, actor: Actor, world: World) -> Engine:
    config = plan.config
    stop = StopRule(stop_ids(config.model, plan.tokenizer), config.rollout.stop, plan.tokenizer)
    needs_a_copy = world.size > 1 or config.rollout.lag  # the actor is in pieces, or busy
    return EmbeddedEngine(_inference_copy(plan) if needs_a_copy else actor.network, stop, plan.cache_tokens)


def _inference_copy(plan: Plan) -> PolicyNetwork:
    """A whole model whose linear layers are in the compute type, as autocast gives them to the learner."""
    model = owned(load_policy(plan.config.model)).requires_grad_(False).to(plan.compute.device)
    network = PolicyNetwork(model, plan.compute)
    if plan.config.compute.forward == "auto":
        choose_path("sampler", network)
    for layer in linear_layers(network.backbone):
        layer.to(plan.compute.dtype)
    return network
