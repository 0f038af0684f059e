"""From a plan to the objects that carry it out. This is the only place that chooses implementations."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from greenroom.config import Config
from greenroom.config.training import AdvantageConfig
from greenroom.data import PromptStream
from greenroom.environments.referee import Referee
from greenroom.learner.actor import Actor, Reference
from greenroom.learner.critic import Critic
from greenroom.learner.meter import Meter
from greenroom.learner.placement import Stage
from greenroom.learner.role import NetworkT
from greenroom.loop import Loop
from greenroom.models import lora
from greenroom.models.critic import load_critic
from greenroom.models.formats.adapter import is_adapter
from greenroom.models.loading import load_policy, stop_ids
from greenroom.models.networks import PolicyNetwork, ValueNetwork
from greenroom.models.probe import choose_path
from greenroom.plan import Plan, make_plan
from greenroom.plan.hardware import keep_freed_memory
from greenroom.rewards.scorer import Scorer
from greenroom.rollout.embedded import EmbeddedEngine
from greenroom.rollout.engine import StopRule
from greenroom.rollout.evaluation import Evaluation
from greenroom.rollout.player import Player
from greenroom.rollout.pool import Pool
from greenroom.types import Metrics

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def build(plan: Plan, interruptible: Callable[[], AbstractContextManager[object]] = nullcontext) -> Loop:
    config = plan.config
    if plan.compute.device.type == "cpu":
        keep_freed_memory()
    stage = Stage(plan.compute.device, offload=config.offload is True)
    base = _owned(load_policy(config.model)).requires_grad_(False) if config.actor.lora else None
    actor = Actor(_policy_network(plan, base), stage, plan.clocks["actor"], config.actor, config.rollout.temperature)
    critic = reference = None
    if plan.critic:
        critic = Critic(_value_network(plan, base), stage, plan.clocks["critic"], config.critic, config.advantage)
    if config.actor.kl_coef:
        frozen = base or _owned(load_policy(config.model)).requires_grad_(False)
        reference = Reference(PolicyNetwork(frozen, plan.compute), stage, config.rollout.temperature)

    for role in (critic, actor):  # the actor stays on stage, to sample
        if role is not None:
            role.take_stage()
            if config.compute.forward == "auto":
                choose_path(role.name, role.network)
    if reference is not None:
        reference.network.use_tuned_path(actor.network.tuned)

    player = _player(plan, actor.network)
    slots = config.rollout.prompts * config.rollout.samples
    stream = PromptStream(plan.prompts, config.seed, config.data.shuffle)
    return Loop(
        config=config,
        pool=Pool(plan.prompts, stream, player, config.rollout, config.seed),
        actor=actor,
        critic=critic,
        reference=reference,
        evaluation=plan.eval_prompts and Evaluation(plan.eval_prompts, player, config.eval, config.seed, slots),
        meter=Meter(stage),
        interruptible=interruptible,
        close=player.close,
    )


def evaluate_model(config: Config) -> Metrics:
    """Score `model` on `data.eval`, with no role but the actor."""
    only_sampling = {
        "data": config.data.model_copy(update={"train": config.data.train or config.data.eval}),
        "actor": config.actor.model_copy(update={"kl_coef": 0.0, "lora": None}),
        "critic": config.critic.model_copy(update={"warmup_steps": None}),
        "advantage": AdvantageConfig(estimator="grpo"),
    }
    with closing(build(make_plan(config.model_copy(update=only_sampling)))) as loop:
        return loop.evaluate()


def _policy_network(plan: Plan, base: PreTrainedModel | None) -> PolicyNetwork:
    config = plan.config
    if base is None or config.actor.lora is None:
        return PolicyNetwork(
            _owned(load_policy(str(plan.weights / "actor" if plan.weights else config.model))), plan.compute
        )
    model = lora.twin(base)
    adapter = lora.add_adapter(
        model, config.actor.lora, None if is_adapter(config.model) else config.model, config.seed
    )
    return _adapted(PolicyNetwork(model, plan.compute), adapter, plan, "actor")


def _value_network(plan: Plan, base: PreTrainedModel | None) -> ValueNetwork:
    assert plan.critic
    config, model = plan.config, _owned(load_critic(plan.critic, resuming=plan.weights is not None))
    if config.critic.lora is None:
        return ValueNetwork(model, plan.compute)
    if base is not None:
        lora.share_equal_weights(model.backbone, base.base_model)
    adapter = lora.add_adapter(model, config.critic.lora, plan.critic.adapter_base, config.seed + 1)
    return _adapted(ValueNetwork(model, plan.compute), adapter, plan, "critic")


def _adapted(network: NetworkT, adapter: lora.Adapter, plan: Plan, role: str) -> NetworkT:
    if plan.weights:
        adapter.load(plan.weights / role)
    network.adapter = adapter
    return network


def _owned(model: ModuleT) -> ModuleT:
    """Loaded weights may be views of their file, at any alignment, and alignment changes how a kernel rounds."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def _player(plan: Plan, policy: PolicyNetwork) -> Player:
    config, tokenizer = plan.config, plan.tokenizer
    stop = StopRule(stop_ids(config.model, tokenizer), config.rollout.stop, tokenizer)
    scorer = Scorer(plan.rewards, config.scoring, tokenizer, config.device, config.seed)
    referee = plan.environment and Referee(
        plan.environment, config.scoring, plan.prompts.encoder, tokenizer, plan.context
    )
    engine = EmbeddedEngine(policy, stop, plan.cache_tokens)
    return Player(engine, scorer, tokenizer, config.rollout.max_new_tokens, plan.context, referee)
