#!/bin/sh
# Runs Tagwire's CUDA tests on this machine's first GPU, then measures it.
# With --simulated, rehearses the same on the simulator, and shows no figure.
set -eu
cd "$(dirname "$0")"

if [ "${1-}" = --simulated ]; then
    unset TEST_GPU
else
    export TEST_GPU=real
    nvidia-smi --query-gpu=name,driver_version,compute_mode --format=csv
fi

# One at a time, because a test watches the GPU's free memory. Run all, whatever fails.
status=0
./cuda-ipc-tests --test-threads=1 || status=1
./pml-tests --test-threads=1 || status=1

if [ -n "${TEST_GPU-}" ]; then
    ./tagwire perf --memory cuda || status=1
else
    driver=$(mktemp -d)
    trap 'rm -r "$driver"' EXIT
    ln -s "$PWD/libcuda_sim.so" "$driver/libcuda.so"
    ln -s "$PWD/libcuda_sim.so" "$driver/libcuda.so.1"
    LD_LIBRARY_PATH=$driver ./tagwire perf --memory cuda >/dev/null || status=1
fi
exit $status
