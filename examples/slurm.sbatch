#!/usr/bin/env bash
# GRPO on a Ray cluster that spans the job's nodes. Submit it from a folder that every node can see:
#   sbatch examples/slurm.sbatch model.path=... data.train_files=... reward.function=math
# A requeued job goes on from its last checkpoint. A job that is submitted again names the unfinished run at its
# start: add trainer.output_dir=THAT_RUN to go on from it.
# To stop it with a save, use `scancel --batch --signal=TERM JOB`. A plain scancel also ends Ray's workers at once.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:TERM@600
set -euo pipefail

export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
head=$(hostname)  # this script runs on the job's first node

srun --nodes=1 --ntasks=1 --nodelist="$head" ray start --block --head --port=6379 --include-dashboard=false &
timeout 300 bash -c "until ray health-check --address=$head:6379 2>/dev/null; do sleep 2; done"
if ((SLURM_NNODES > 1)); then
    others=$((SLURM_NNODES - 1))
    srun --nodes=$others --ntasks=$others --exclude="$head" ray start --block --address="$head:6379" &
fi

# By exec, so that the signal before the time limit reaches rlcore, which then saves.
exec rlcore run grpo launcher=ray launcher.address="$head:6379" launcher.workers=$((SLURM_NNODES * 8)) \
    trainer.output_dir="$PWD/runs/$SLURM_JOB_ID" "$@"
