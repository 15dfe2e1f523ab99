# Sourced by the other scripts, from the repository root.

# make_env FOLDER [PYTHON]: create a virtual environment unless it exists, and activate it.
make_env() {
    [ -x "$1/bin/python" ] || "${2:-python3}" -m venv "$1"
    source "$1/bin/activate"
    python -m pip install --quiet 'pip>=25.1'  # the first with dependency groups
}
