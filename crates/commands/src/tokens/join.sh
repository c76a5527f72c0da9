# shellcheck shell=sh
# Fetches the pool's agent from the control plane, checks it against the hash that the API gives, and runs it.
# The lines before these set CONFIG, SERVERS and PLANES. More arguments go to the agent.
set -eu
cd "$(dirname "$0")"
case $(uname -m) in aarch64) arch=arm64 ;; *) arch=amd64 ;; esac

fetch() {
  for server in $SERVERS; do
    # Every API server has the name "kubernetes" in its certificate, whatever it is reached by.
    answer=$(curl -fsS -m 20 --noproxy '*' --cacert ca.crt -H @header --connect-to "kubernetes:443:$server" \
      "https://kubernetes/api/v1/namespaces/kubestead-system/configmaps/$CONFIG") || continue
    hash=$(printf '%s\n' "$answer" | sed -n "s/.*\"agent-$arch\": *\"\([0-9a-f]\{64\}\)\".*/\1/p")
    [ -n "$hash" ] || { echo "$CONFIG has no agent for $arch" >&2 && return 1; }
    for plane in $PLANES; do
      curl -fsS --connect-timeout 5 -m 300 --noproxy '*' -o "$agent" "http://$plane/agent/$hash" &&
        echo "$hash  $agent" | sha256sum -c --quiet && chmod +x "$agent" && return
    done
  done
  return 1
}

if ! agent=$(command -v kubestead); then
  command -v curl >/dev/null || { echo "joining needs curl, or kubestead itself" >&2 && exit 1; }
  # /run may not allow programs.
  agent=$(mktemp /var/lib/.kubestead-XXXXXX)
  trap 'rm -f "$agent"' EXIT
  until fetch; do
    echo "cannot fetch the agent; 401 means that the token has expired, and 403 that it is another pool's" >&2
    [ "$((tries = ${tries:-0} + 1))" -lt 60 ] || exit 1
    sleep 10
  done
fi
"$agent" agent --bootstrap-config-name "$CONFIG" --invitation invitation.json "$@"
rm -f invitation.json ca.crt header join.sh
rmdir /run/kubestead-join 2>/dev/null || true
