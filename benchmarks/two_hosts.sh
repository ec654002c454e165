#!/bin/bash
# Our lead over raw mpi4py between two hosts over TCP. They are network namespaces, so it needs root.
set -euo pipefail
cd "$(dirname "$0")/.."
[ "$(id -u)" = 0 ] || { echo "Two hosts: skipped, as namespaces need root."; exit 0; }
export CLUSTER=pdb$$
trap 'tests/cluster.sh down' EXIT
tests/cluster.sh up 2
for pair in mpich:.venv openmpi:.venv-openmpi; do
    echo "${pair%:*}"
    tests/cluster.sh "${pair%:*}" "$PWD/${pair#*:}" 2 1 benchmarks/over_a_network.py
done
