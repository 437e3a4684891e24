#!/bin/sh
# Usage, from the project's folder: install.sh VLLM_RELEASE FOLDER
# Puts vLLM and this package in an environment of their own, apart from any Neuron SDK.
set -eu
python -m venv "$2"
"$2/bin/pip" install --no-cache-dir --quiet -r requirements/uv.txt
"$2/bin/uv" pip install --no-cache --quiet --compile-bytecode --python "$2" \
    -r "requirements/vllm-$1.txt" -r requirements/s3.txt .
