#!/bin/sh
# Usage: check_installs.sh ABSOLUTE_PATH_OF_PYTHON
# Installs plait from a built wheel with no extra, and from the last commit's git URL with those that need no GPU, and
# runs each away from the checkout.
set -eu
python=$1 checkout=$PWD work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$python" -m build --outdir "$work/dist" . >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
cd "$work"
export PLAIT_CACHE_DIR="$work/cache"

install() {
    echo "Installing $1"
    "$python" -m venv --clear venv
    venv/bin/pip install --quiet --no-compile "$1"
    for file in $(git -C "$checkout" ls-files src/plait); do
        ls venv/lib/python*/site-packages/"${file#src/}" >/dev/null
    done
}

install "$work"/dist/*.whl
venv/bin/plait bench --device cpu --size 0.001 >table 2>log || { cat log; exit 1; }
venv/bin/python "$checkout/examples/lanczos.py"

install "plait[mpi,plot,threads] @ git+file://localhost$checkout"
venv/bin/plait bench --device cpu --size 0.001 --plot chart.png >table 2>log || { cat log; exit 1; }
grep -m 1 'plait threads .*x' table
test -s chart.png
venv/bin/python "$checkout/examples/distributed_cg.py"
