#!/usr/bin/env bash
# Usage, from this folder: sbatch resume.sbatch RUN_FOLDER TRAINING_COMMAND...
# Each time the job starts, on however many nodes, it converts the run's latest checkpoint on all
# of them and then starts the training command on each. See docs/cluster.md.
#SBATCH --job-name=train
#SBATCH --nodes=4-16
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

run=${1:?name the folder that DeepSpeed saves checkpoints in}
shift

# The training command copies this to "checkpoint": {"load_universal": ...} in its ds_config.
export LOAD_UNIVERSAL=false
if [[ -f $run/latest ]]; then
  universal=$(<"$run/latest")_universal
  # The pointer is written last, so a conversion that was interrupted runs again, and resumes.
  if [[ ! -f $run/latest_universal || $(<"$run/latest_universal") != "$universal" ]]; then
    "$SLURM_SUBMIT_DIR/with-ray" shardmill convert "$run" "$run/$universal" --engine ray --overwrite
  fi
  LOAD_UNIVERSAL=true
fi

srun "$@"
