"""Greenroom inside your own Ray Train job, for what `greenroom train --ray` doesn't set, such as restarts.

python examples/cluster/ray_train.py /shared/config.yaml 16
"""

import sys
from pathlib import Path

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

import greenroom

config, workers = Path(sys.argv[1]).absolute(), int(sys.argv[2])


def work() -> None:
    greenroom.train(config)  # after a restart, this resumes from the last checkpoint


ray.init("auto")
TorchTrainer(
    work,
    scaling_config=ScalingConfig(num_workers=workers, use_gpu="GPU" in ray.cluster_resources()),
    torch_config=TorchConfig(timeout_s=6 * 3600),
    run_config=RunConfig(storage_path=str(config.parent / ".ray"), failure_config=FailureConfig(max_failures=3)),
).fit()
