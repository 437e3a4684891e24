#!/bin/sh
# Usage: add-transformers-5.sh UV SDK_PYTHON
# Puts transformers 5 in a folder of its own inside the SDK's environment. Only the models that need
# it get that folder on their path, so NxDI keeps the transformers 4 that it needs.
set -eu
folder=$("$2" -c 'import sys; print(sys.prefix)')/transformers-5
# The SDK's compiled packages need its own NumPy.
echo numpy | "$1" pip install --quiet --compile-bytecode --python "$2" --target "$folder" \
    --excludes /dev/stdin -r "$(dirname "$0")/../requirements/transformers-5.txt"
