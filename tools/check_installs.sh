#!/bin/sh
# Usage: check_installs.sh PYTHON
# Installs plait from a built wheel and from the last commit's git URL, and runs it away from the checkout.
set -eu
python=$1 checkout=$PWD work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$python" -m build --outdir "$work/dist" . >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }

for source in "$work"/dist/*.whl "git+file://$checkout"; do
    echo "Installing $source"
    "$python" -m venv --clear "$work/venv"
    "$work/venv/bin/pip" install --quiet "$source"
    (cd "$work" && venv/bin/plait bench --size 0.001 --json 2>/dev/null | grep -c '"correct": true')
    for file in $(git ls-files src/plait); do
        ls "$work"/venv/lib/python*/site-packages/"${file#src/}" >/dev/null
    done
done
