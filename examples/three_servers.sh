#!/usr/bin/env bash
# Serves a generator, an embedder and a reranker side by side, on three ports from PORT on.
# It needs four cores, so an inf2.24xlarge or larger. The arguments go to all three servers.
set -eu
port=${PORT:-8000}

# If one server ends, so do the others, and whatever started this script can start it again.
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT

NEURON_RT_VISIBLE_CORES=0-1 vllm serve "${GENERATOR:-Qwen/Qwen3-8B}" \
    --port "$port" --tensor-parallel-size 2 "$@" &
NEURON_RT_VISIBLE_CORES=2 vllm serve "${EMBEDDER:-sentence-transformers/all-MiniLM-L6-v2}" \
    --port "$((port + 1))" --runner pooling "$@" &
NEURON_RT_VISIBLE_CORES=3 vllm serve "${RERANKER:-cross-encoder/ms-marco-MiniLM-L6-v2}" \
    --port "$((port + 2))" --runner pooling "$@" &
wait -n
