"""Ranks as the workers of a Ray Train job."""

import os
from functools import partial
from pathlib import Path

from greenroom.config import Config
from greenroom.errors import InputError, RunError
from greenroom.trainer import train
from greenroom.world import PATIENCE, RESUME


def run_on_ray(config: Config, ranks: int) -> None:
    """Train on the running cluster that RAY_ADDRESS names, or else on the one that this machine belongs to."""
    try:
        import ray
        from ray.train import RunConfig, ScalingConfig, TrainingFailedError
        from ray.train.torch import TorchConfig, TorchTrainer
    except ImportError as error:
        raise InputError(f"--ray needs Ray Train ({error}). In Greenroom's clone, run: pip install '.[ray]'") from error
    try:
        ray.init(os.environ.get("RAY_ADDRESS", "auto"))
    except ConnectionError as error:
        raise InputError("no Ray cluster is running here. Start one with `ray start`, or set RAY_ADDRESS.") from error
    try:
        has_gpus = config.device != "cpu" and "GPU" in ray.cluster_resources()
        TorchTrainer(
            partial(_work, config, Path.cwd()),
            scaling_config=ScalingConfig(num_workers=ranks, use_gpu=has_gpus),
            torch_config=TorchConfig(timeout_s=int(PATIENCE.total_seconds())),
            # Ray's own records need a folder that every node sees, too.
            run_config=RunConfig(storage_path=str(Path(config.output_dir).absolute() / ".ray")),
        ).fit()
    except TrainingFailedError as error:
        raise _as_ours(error) from error
    finally:
        ray.shutdown()


def _work(config: Config, directory: Path) -> None:
    os.chdir(directory)  # paths on the command line are relative to it
    train(config)


def _as_ours(error: Exception) -> InputError | RunError:
    causes = list(getattr(error, "worker_failures", {}).values())
    for kind in (InputError, RunError):
        for cause in causes:
            if isinstance(cause, kind):
                return kind(*cause.args)
    return RunError(f"The Ray job failed. {RESUME} {error}")
