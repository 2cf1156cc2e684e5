#!/bin/sh
# sbatch --nodes 4 --gpus-per-node 8 launch/slurm.sbatch embed SHARDS --out RELEASE --epsilon 1
# A job that is requeued goes on where it stopped. --mem=0 asks for all of a node's memory, which --exclusive does not.
#SBATCH --job-name=vpntk
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
set -eu
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export HEAD PORT="${PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
exec srun --kill-on-bad-exit sh -c 'exec torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" \
    --master-addr "$HEAD" --master-port "$PORT" --nproc-per-node "${RANKS:-gpu}" -m vpntk_dist "$@"' vpntk "$@"
