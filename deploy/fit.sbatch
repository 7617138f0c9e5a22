#!/usr/bin/env bash
# One fit on a Ray cluster that lasts as long as the Slurm job, with a worker on each node.
# From an activated environment, with paths that every node sees:
#   sbatch deploy/fit.sbatch photos --labels labels.csv --out runs/a
# For GPUs: sbatch --gpus-per-node=1 ...
#SBATCH --job-name=eyespot
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=08:00:00
#SBATCH --requeue
# Ray's own ports are fixed, so two clusters cannot share a node.
#SBATCH --exclusive
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled: DO_NOT_TRACK=1
export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI=
export HF_HUB_DISABLE_TELEMETRY=1 ORT_DISABLE_TELEMETRY=1
export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}

# Ray probes cloud metadata addresses unless it finds this file in its home. Starting there also
# keeps a cluster.py of yours from the workers.
ray_home=$(mktemp -d "$PWD/.ray-home.XXXXXX")
trap 'rm -rf "$ray_home"' EXIT
echo '{}' >"$ray_home/ray_bootstrap_config.yaml"

# Slurm ends these steps, and so Ray, when this script ends.
start_on() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        --chdir="$ray_home" env HOME="$ray_home" \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
}

head=$SLURMD_NODENAME
address=$head:6379
start_on "$head" --head --port=6379 --include-dashboard=false
for _ in {1..60}; do
    ray health-check --address="$address" && break
    sleep 2
done
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    if [[ $node != "$head" ]]; then start_on "$node" --address="$address"; fi
done

timeout 300 python -P - "$address" "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys, time, ray

ray.init(sys.argv[1])
print(f"Waiting for {sys.argv[2]} nodes.", flush=True)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(2)
PYTHON

eyespot fit --address "$address" --workers "$SLURM_JOB_NUM_NODES" "$@"
