#!/bin/sh
# One task per GPU:  sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 launch/slurm.sh -m distgemm run
#SBATCH --job-name distgemm
exec srun --kill-on-bad-exit python "$@"
