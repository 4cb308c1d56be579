# Sourced by the other scripts. `prepare TARGET` installs the checkout with its extras into
# .venv, and does nothing, so needs no network, while the dependencies are unchanged.

root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
venv=$root/.venv
unset PYTHONDONTWRITEBYTECODE # or every start would compile every library again

fail() {
    echo "tokenroom: $1" >&2
    exit 2
}

find_python() {
    for name in python3 python3.14 python3.13 python3.12 python3.11 python; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    fail "Python 3.11 or newer is needed. Install it, or install uv, and try again."
}

install_with_uv() {
    [ -x "$venv/bin/python" ] || uv venv --quiet --clear --python '>=3.11' "$venv"
    uv pip install --python "$venv/bin/python" --constraint constraints.txt --editable "$1"
}

pip() {
    "$venv/bin/python" -m pip --disable-pip-version-check "$@"
}

install_with_pip() {
    if ! pip --version >/dev/null 2>&1; then
        python=$(find_python) || exit 2
        "$python" -m venv --clear "$venv" ||
            fail "Python cannot make a virtual environment. On Debian, install python3-venv."
    fi
    # uv installs in a fraction of the time, but would bypass a mirror that pip is set to use.
    if ! pip config list | grep -q -e '\.index-url' -e no-index &&
        pip install --quiet --constraint constraints.txt uv &&
        (PATH=$venv/bin:$PATH && install_with_uv "$1"); then
        return
    fi
    pip install --no-compile --constraint constraints.txt --editable "$1"
}

prepare() {
    state=$({ echo "$root" && cat "$root/pyproject.toml" "$root/constraints.txt"; } | cksum)
    for done_for in "$1" '.[dev]'; do
        if [ -x "$venv/bin/python" ] &&
            [ "$(cat "$venv/prepared" 2>/dev/null)" = "$done_for $state" ]; then
            return
        fi
    done
    echo "Setting up $venv ..." >&2
    installer=install_with_pip
    if command -v uv >/dev/null 2>&1; then installer=install_with_uv; fi
    (cd "$root" && "$installer" "$1") >&2 </dev/null ||
        fail "The installation failed. The lines above say why."
    echo "$1 $state" >"$venv/prepared"
}
