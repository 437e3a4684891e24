#!/bin/sh
# Usage: docker/install.sh VLLM_RELEASE FOLDER [SDK_FOLDER]
# Runs install.sh for an image, which should keep no downloads. Without SDK_FOLDER it has no SDK.
set -eu
[ -n "${3:-}" ] || export SDK=none
UV_NO_CACHE=1 VLLM=$1 SDK_FOLDER=${3:-} exec "$(dirname "$0")/../install.sh" "$2"
