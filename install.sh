#!/bin/sh
set -eu
usage="Usage: install.sh FOLDER [WHEEL]

Makes FOLDER a virtual environment with vLLM and this package, which comes from this checkout or
from WHEEL. The Neuron SDK needs another torch than vLLM, so it gets an environment of its own
inside FOLDER, where the package finds it. Run it again to upgrade. These variables change it:

  PYTHON      The interpreter. The default is python3.
  VLLM        A release of vLLM that has a file in requirements/. The default is 0.35.0.
  SDK         Likewise for the SDK, or none. The default is 2.28.
  SDK_FOLDER  Another place for the SDK's environment. If you have one there, it is used as it is.
  SDK_INDEX   A mirror of AWS's package index."

fail() {
    echo "$1" >&2
    exit 2
}

case ${1:--} in -*) fail "$usage" ;; esac
project=$(cd "$(dirname "$0")" && pwd)
folder=$(realpath -ms "$1")
shift
[ $# -gt 0 ] || set -- "$project"
python=${PYTHON:-python3} vllm=${VLLM:-0.35.0} sdk=${SDK:-2.28}
pins=$project/requirements
link=$folder/neuron-sdk
sdk_folder=$(realpath -m "${SDK_FOLDER:-$link}")
ours=$sdk_folder/.vllm-neuron-sdk

[ -f "$pins/vllm-$vllm.txt" ] || fail "VLLM is $vllm, and there is no requirements/vllm-$vllm.txt."
[ "$sdk" = none ] || [ -f "$pins/sdk-$sdk.txt" ] ||
    fail "SDK is $sdk, and there is no requirements/sdk-$sdk.txt."
[ -L "$link" ] || [ ! -e "$link" ] || [ "$sdk_folder" = "$(realpath "$link")" ] ||
    fail "$folder has an SDK of its own. Delete $link, or unset SDK_FOLDER."
[ "$sdk" = none ] || [ ! -e "$ours" ] || [ "$(cat "$ours")" = "$sdk" ] ||
    fail "$sdk_folder has SDK $(cat "$ours"), and not $sdk. Set SDK to that, or name a new folder."
case $vllm:$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])') in
    *:3.11 | *:3.12) ;;
    0.9.2:3.10 | 0.1?.*:3.10) ;;
    *) fail "vLLM $vllm and the SDK need Python 3.11 or 3.12. Name one in PYTHON." ;;
esac

export UV_NATIVE_TLS="${UV_NATIVE_TLS:-true}" UV_COMPILE_BYTECODE="${UV_COMPILE_BYTECODE:-true}"
uv=$folder/bin/uv
"$python" -m venv "$folder"
"$folder/bin/pip" install --no-cache-dir --quiet -r "$pins/uv.txt"

if [ "$sdk" != none ]; then
    # The mark lets a later run finish an SDK that failed, and keeps it from changing the user's.
    if [ ! -e "$sdk_folder/bin/python" ] || [ -e "$ours" ]; then
        echo "Installing Neuron SDK $sdk in $sdk_folder."
        mkdir -p "$sdk_folder"
        echo "$sdk" >"$ours"
        "$python" -m venv "$sdk_folder"
        # PyPI has placeholders with the names of AWS's packages. The pinned versions keep them out.
        "$uv" pip install --quiet --python "$sdk_folder" -r "$pins/sdk-$sdk.txt" \
            --index "${SDK_INDEX:-https://pip.repos.neuron.amazonaws.com}" \
            --index-strategy unsafe-best-match
    fi
    if grep -q '^transformers==5' "$pins/vllm-$vllm.txt"; then
        "$project/docker/add-transformers-5.sh" "$uv" "$sdk_folder/bin/python"
    fi
    [ "$sdk_folder" = "$(realpath -m "$link")" ] || ln -sfn "$sdk_folder" "$link"
fi

echo "Installing vLLM $vllm in $folder."
# Otherwise uv would keep an installed copy of the same version, which may have older code.
"$uv" pip install --quiet --python "$folder" --reinstall-package vllm-neuron \
    -r "$pins/vllm-$vllm.txt" -r "$pins/s3.txt" "$@"
echo "Done. To use it, run: . $folder/bin/activate"
