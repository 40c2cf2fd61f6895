// The script and unit that make a HyperShift worker trust the named certificates. HyperShift writes the kubelet's
// kubeconfigs itself, credentials included, so they are edited on the node and never replaced.
import { shellQuote } from "../../../core/base/text.ts";
import { type Certificate, formatCertificates } from "../../../core/x509/certificate.ts";
import type { NodeContent } from "./content.ts";

const BUNDLE = "/etc/kubernetes/kubetrust/server-ca.crt";
const SCRIPT_PATH = "/etc/kubernetes/kubetrust/add-server-ca.sh";
const KUBELET_KUBECONFIG = "/var/lib/kubelet/kubeconfig";

// Every change to this text changes the hash, and so replaces the workers of every NodePool that uses it.
const SCRIPT = String.raw`#!/bin/sh
# Written by kubetrust. Usage: add-server-ca.sh BUNDLE KUBECONFIG...
# Adds the CAs of BUNDLE to the CA data of each kubeconfig that exists, and changes nothing else in it.
set -eu
umask 077
export LC_ALL=C
bundle=$1
shift
field='certificate-authority-data"?[[:blank:]]*:[[:blank:]]*["'\'']?[A-Za-z0-9+/=]+'

# Prints the certificates of the bundle that standard input lacks, however its lines are wrapped.
missing() {
  awk -v held="$(tr -d '[:space:]')" '
    { pem = pem $0 "\n"; flat = flat $0 }
    /^-----END/ { gsub(/ /, "", flat); if (!index(held, flat)) printf "%s", pem; pem = flat = "" }
  ' "$bundle"
}

update() {
  values=$(grep -v '^[[:blank:]]*#' "$1" | grep -oE "$field" | sed 's,.*[^A-Za-z0-9+/=],,' | sort -u)
  if [ -z "$values" ]; then
    echo "$1: no certificate-authority-data to add to" >&2
    return 1
  fi
  staged=$1.kubetrust
  trap 'rm -f "$staged"' EXIT
  cp -a "$1" "$staged"
  for old in $values; do
    held=$(printf %s "$old" | base64 -d)
    if ! printf '%s\n' "$held" | awk 'NF { last = $0 } END { exit last !~ /-----END/ }'; then
      echo "$1: its certificate-authority-data is not whole PEM on one line" >&2
      return 1
    fi
    added=$(printf %s "$held" | missing)
    [ -n "$added" ] || continue
    new=$(printf '%s\n%s\n' "$held" "$added" | base64 | tr -d '\n')
    text=$(awk -v field="$field" -v old="$old" -v new="$new" '
      {
        rest = $0
        while (match(rest, field)) {
          value = substr(rest, RSTART, RLENGTH)
          sub(/.*[^A-Za-z0-9+\/=]/, "", value)
          printf "%s%s", substr(rest, 1, RSTART + RLENGTH - length(value) - 1), (value == old ? new : value)
          rest = substr(rest, RSTART + RLENGTH)
        }
        print rest
      }
    ' "$staged")
    printf '%s\n' "$text" >"$staged"
  done
  [ "$(cksum <"$1")" != "$(cksum <"$staged")" ] || return 0
  sync "$staged"
  mv "$staged" "$1"
  echo "$1: added the CAs of $bundle"
}

status=0
for kubeconfig; do
  [ -e "$kubeconfig" ] || continue
  set +e
  (set -e; update "$(readlink -f "$kubeconfig")")
  [ $? -eq 0 ] || status=1
  set -e
done
exit $status
`;

/** The unit is WantedBy the kubelet, not RequiredBy, so that a failed kubeconfig edit does not keep a node down. */
export function nodePoolContent(authorities: readonly Certificate[], bootstrapKubeconfig: string): NodeContent {
  const command = ["/bin/sh", SCRIPT_PATH, BUNDLE, bootstrapKubeconfig, KUBELET_KUBECONFIG].map(shellQuote).join(" ");
  const unit = `[Unit]
Description=Add the API server's CAs to the kubelet's kubeconfigs
Before=kubelet.service

[Service]
Type=oneshot
ExecStart=${command}

[Install]
WantedBy=kubelet.service multi-user.target
`;
  return {
    files: [
      { path: SCRIPT_PATH, mode: 0o755, text: SCRIPT },
      { path: BUNDLE, mode: 0o644, text: formatCertificates(authorities) },
    ],
    units: [{ name: "kubetrust-server-ca.service", text: unit }],
  };
}
