#!/usr/bin/env bash
# Runs the distributed example as two nodes of two ranks, each in a network namespace of its own, joined by a veth pair.
# Needs root and iproute2. Its loss must be that of the same four ranks on one node.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'ip netns del npu-$$-0; ip netns del npu-$$-1; rm -r "$scratch"' EXIT

for node in 0 1; do
  ip netns add "npu-$$-$node"
done
ip link add wire netns "npu-$$-0" type veth peer name wire netns "npu-$$-1"
for node in 0 1; do
  ip -n "npu-$$-$node" address add "10.0.0.$((node + 1))/24" dev wire
  ip -n "npu-$$-$node" link set wire up
  ip -n "npu-$$-$node" link set lo up
done

export TORCH_NPU_CHECK=error
launch() { # NODE NODES RANKS FOLDER
  GLOO_SOCKET_IFNAME=wire ip netns exec "npu-$$-$1" timeout 600 "$python" -m torch.distributed.run --node-rank "$1" \
    --nnodes "$2" --nproc-per-node "$3" --master-addr 10.0.0.1 --local-addr "10.0.0.$(($1 + 1))" \
    examples/train_distributed.py --steps 6 --checkpoints "$scratch/$4"
}
launch 1 2 2 two &
launch 0 2 2 two | grep loss | tee "$scratch/two.log"
wait $!
launch 0 1 4 one | grep loss >"$scratch/one.log"
diff "$scratch/one.log" "$scratch/two.log"
echo "Two nodes match one."
