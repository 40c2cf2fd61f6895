#!/bin/sh
# kubetrust @VERSION@ for Linux on @MACHINE@, with Node @NODE@ and its libraries.
# This script unpacks the archive that follows it, once, and runs what is in it. For the licences, run it with --licenses.

fail() {
  printf 'error: %s\n  fix: %s\n' "$1" "$2" >&2
  exit 1
}

# Nobody but this user and the owner of / may be able to change the folder $1, or any folder above it.
require_private() {
  set -- "$1"
  while [ "$1" != / ]; do
    parent=${1%/*}
    set -- "${parent:-/}" "$@"
  done
  facts=$(stat -c '%u %a' -- "$@") || exit 1
  owner_of_root=${facts%% *}
  while read -r owner mode; do
    # In a sticky folder such as /tmp, others can add entries and not replace ours. That will do above our own folder.
    if [ "$owner" != "$user" ] && [ "$owner" != "$owner_of_root" ]; then
      fail "will not run from $base: $1 belongs to another user" "$elsewhere"
    elif [ $((0$mode & 022)) != 0 ] && { [ $((0$mode & 01000)) = 0 ] || [ $# = 1 ]; }; then
      fail "will not run from $base: other users can write to $1" "chmod go-w it, or $elsewhere"
    fi
    shift
  done <<FACTS
$facts
FACTS
}

payload() { tail -n +@PAYLOAD_LINE@ -- "$KUBETRUST_LAUNCHER"; }

# The runtime appears by one rename, so it is whole or absent, whatever is killed and however many run at once.
unpack() (
  umask 077
  [ "$(uname -m)" = @MACHINE@ ] ||
    fail "this file is for @MACHINE@, and this machine is $(uname -m)" "build it on a machine of this kind"
  [ "$(payload | sha256sum)" = "@SHA256@  -" ] ||
    fail "$KUBETRUST_LAUNCHER is damaged or incomplete" "copy it again as a binary file, and check it against its .sha256 file"
  exec 9<"$base"
  flock 9 || fail "cannot lock $base" "install util-linux"
  [ -d "$runtime" ] && exit
  partial=$base/partial
  rm -rf -- "$partial"
  if ! { mkdir -- "$partial" && payload | tar -xz --no-same-owner --no-same-permissions -C "$partial" -f -; }; then
    rm -rf -- "$partial"
    fail "cannot unpack into $base" "make room there for @MEGABYTES@ MB, or $elsewhere"
  fi
  sync -- "$partial"/bin/* "$partial"/lib/* "$partial"/bin "$partial"/lib 2>/dev/null
  mv -T -- "$partial" "$runtime" || exit 1
  # The runtime before this one stays, for an agent that still runs from it.
  cd -- "$base" && ls -dt -- runtime-* | tail -n +3 | while read -r old; do
    [ "$base/$old" = "$runtime" ] || { mv -T -- "$old" partial && rm -rf partial; }
  done
  exit 0
)

# In a subshell, so that kubetrust gets the caller's environment as it was.
prepare() (
  PATH=/usr/bin:/bin:$PATH
  user=$(id -u) || exit 1
  elsewhere="set KUBETRUST_RUNTIME_DIR to a folder of your own that allows programs"
  # sudo may leave HOME as it was, so root never uses it.
  if [ "$user" = 0 ]; then place=/var/lib; else place=${XDG_CACHE_HOME:-$HOME/.cache}; fi
  place=$(readlink -m -- "${KUBETRUST_RUNTIME_DIR:-$place}") || exit 1
  base=${place%/}/kubetrust-runtime
  [ -d "$base" ] || (umask 077 && mkdir -p -- "$base") || fail "cannot make $base" "$elsewhere"
  [ ! -L "$base" ] || fail "will not run from $base: it is a symbolic link" "$elsewhere"
  case $base in *[:\;\$]*) fail "the loader cannot use $base: its name has one of : ; \$" "$elsewhere" ;; esac
  require_private "$base"
  runtime=$base/runtime-@ID@
  [ -d "$runtime" ] || unpack || exit 1
  [ -x "$runtime/lib/@LOADER@" ] || fail "cannot run programs from $base, which may be mounted noexec" "$elsewhere"
  printf %s "$runtime"
)

KUBETRUST_LAUNCHER=$(PATH=/usr/bin:/bin:$PATH readlink -f -- "$0") || exit 1
export KUBETRUST_LAUNCHER
kubetrust_runtime=$(prepare) || exit 1
if [ "$*" = --licenses ]; then exec cat -- "$kubetrust_runtime/bin/LICENSES.txt"; fi
case ${0##*/} in
  kubectl-trust) set -- "$kubetrust_runtime/bin/kubectl-trust" "$@" ;;
  *) set -- "$kubetrust_runtime/bin/bin.cjs" "$@" ;;
esac
# The paths that were compiled into Node are the build machine's: here they could be anybody's.
exec "$kubetrust_runtime/lib/@LOADER@" --inhibit-rpath "" --library-path "$kubetrust_runtime/lib" \
  "$kubetrust_runtime/bin/node" --openssl-config=/dev/null "$@"
