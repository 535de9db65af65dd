#!/bin/sh
# Trains across pre-emptions and time limits. For example:
#   sbatch --ntasks 8 --gpus-per-task 1 train.sbatch --solver solver.prototxt
#
#SBATCH --job-name=monsoon
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120

# It runs srun itself, and so exits as the job did even if a task was killed on the way.
monsoon slurm "$@"
status=$?

# A checkpoint was taken ahead of the time limit.
if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
