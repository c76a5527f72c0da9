# shellcheck shell=bash
# Sourced by the other scripts.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/sbin:/sbin
# Programs that only tests use. They are kept out of the system.
export TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/kubestead/test-tools

say() { printf '%s\n' "$*" >&2; }
have() { command -v "$1" >/dev/null; }

# Prints why local clusters cannot run here, and nothing if they can.
why_no_containers() {
  if [ "$(id -u)" != 0 ]; then
    echo "they need root"
  elif ! unshare --mount --net --pid --fork true 2>/dev/null; then
    echo "this machine does not allow new namespaces"
  elif ! have runc || ! have mmdebstrap; then
    echo "runc or mmdebstrap is missing"
  elif ! have micromamba; then
    echo "they take Kubernetes from conda-forge, and micromamba is not on PATH"
  fi
}
