#!/bin/bash
# sbatch examples/cluster/slurm.sh config.yaml [key=value ...]
# Submit it from an activated environment. That, the config's files and output_dir must be on a shared file system.
#SBATCH --job-name=greenroom
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# The run saves and stops before SLURM's limit. Submit the same command again to go on.
srun --kill-on-bad-exit torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m greenroom train "$@" checkpoint.time_limit=03:45:00
