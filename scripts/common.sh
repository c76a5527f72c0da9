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

# Sorts a script's arguments into `names`, of tests or scenarios, and `options` for the test programs.
sort_arguments() {
  names=() options=()
  while [ $# != 0 ]; do
    case $1 in
    --skip | --test-threads | --format | --color) options+=("$1" "${2:?$1 takes a value}") && shift ;;
    -*) options+=("$1") ;;
    *) names+=("$1") ;;
    esac
    shift
  done
}

# Prints the names of the tests that `cargo test` would run with these arguments, which must include `--`.
list_tests() {
  cargo test --quiet --workspace --locked "$@" --list | sed -n 's/: test$//p'
}

# Prints the test, the name and the marks of each scenario that SCENARIOS and LONG_SCENARIOS choose. It makes no cluster.
# Arguments go to the test programs.
list_scenarios() (
  scratch=$(mktemp -d)
  trap 'rm -r "$scratch"' EXIT
  touch "$scratch/list"
  SCENARIO_LIST=$scratch/list cargo test --quiet --workspace --locked --test clusters --test aws -- lists_its_scenarios "$@" \
    >"$scratch/log" || { cat "$scratch/log" >&2 && exit 1; }
  sort --stable --key 1,1 "$scratch/list"
)

# Lets the tests on clusters run one more thread than have a turn, in which the next test fills the cache.
cluster_threads() { echo "${RUST_TEST_THREADS:-$((${CLUSTERS_AT_ONCE:-1} + 1))}"; }
