#!/usr/bin/env bash
#SBATCH --job-name=@name
#SBATCH --nodes=@nodes
#SBATCH --gres=@gres
#SBATCH --time=@minutes
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --output=%x-%j.log
# Submit this from the environment that has Galley. Tokens and keys are inherited from it.
set -euo pipefail
export @variables RAY_USAGE_STATS_ENABLED=0
# Only this job's processes may talk to its cluster.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
export HF_HOME="${HF_HOME:-$HOME/.cache/huggingface}"

job=$(mktemp -d)
steps=()
finish() {
  kill "${steps[@@]}" 2>/dev/null || true
  wait
  rm -rf "$job"
}
trap finish EXIT

write() {
  mkdir -p "$(dirname "$job/$1")"
  cat >"$job/$1"
}
@files

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$(getent ahostsv4 "${hosts[0]}" | awk '$1 !~ /^127\./ { print $1; exit }' || true)
head=${head:-$(hostname -I | awk '{ print $1 }')}
port=$((6400 + SLURM_JOB_ID % 1000))
devices=@devices
start_on() {
  srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --nodelist="$1" "${@@:2}" &
  steps+=("$!")
}

# With this file in its HOME, the head does not ask the cloud metadata addresses where it runs.
echo '{}' >"$job/ray_bootstrap_config.yaml"
start_on "${hosts[0]}" env GALLEY_HOME="$HOME" HOME="$job" ray start --block "$devices" \
  --head --node-ip-address="$head" --port="$port" --include-dashboard=false
for _ in {1..120}; do
  (: >"/dev/tcp/$head/$port") 2>/dev/null && break
  sleep 1
done
for host in "${hosts[@@]:1}"; do
  start_on "$host" ray start --block "$devices" --address="$head:$port"
done

RAY_ADDRESS="$head:$port" python -m galley train "$job/@recipe"
