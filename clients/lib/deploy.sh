#!/bin/sh
# The host's side of a deployment; see deploy.h. A shell reads this from its standard input, and
# the braces make it read to the end before it says anything.
{
  say() { echo "sonde-deploy $*"; }

  # Prints why the file cannot hold the agent, if it cannot.
  obstacle() {
    if ! (umask 077 && set -C && : >"$file" && chmod 700 "$file"); then
      echo "cannot be written"
    elif ! dd if=/dev/zero bs="$size" count=1 >"$file" || ! echo 'exit 0' >"$file"; then
      echo "is full"
    elif ! "$file"; then
      echo "is mounted noexec"
    fi
  }

  # From here on the file has no name, so nothing is left however this ends.
  open_file() {
    obstacles=
    trap 'rm -f "$file"; exit 1' HUP TERM
    for folder in "$TMPDIR" "$XDG_RUNTIME_DIR" /tmp /dev/shm /var/tmp "$HOME"; do
      [ -d "$folder" ] || continue
      file=$folder/.sonded-$secret
      why=$(obstacle 2>/dev/null)
      # shellcheck disable=SC2094
      [ -n "$why" ] || exec 4>"$file" 3<"$file"
      rm -f "$file" 2>/dev/null
      [ -n "$why" ] || return 0
      obstacles="$obstacles; $folder $why"
    done
    return 1
  }

  # Only dd is sure to read no further than it is told, but a pipe may give it less.
  receive() {
    have=0
    while [ "$have" -lt "$size" ]; do
      had=$have
      dd bs=65536 count=1 >&4 2>/dev/null || return
      have=$(($(wc -c </proc/self/fd/3)))
      [ "$have" -gt "$had" ] || return
      say progress
    done
  }

  fail() {
    say failed "$@"
    exit 1
  }

  # What a login script has printed may lack its line's end.
  echo
  if command -v sonded >/dev/null; then
    say ready
    exec sonded --stdio
  fi
  for tool in uname chmod dd rm wc; do
    command -v "$tool" >/dev/null || fail "it has no $tool command"
  done
  say machine "$(uname -sm)"
  [ -d /proc/self/fd ] || fail "/proc is not mounted there"
  read -r size secret || exit
  open_file || fail "it has no place for a program of $size bytes, so set \$TMPDIR there$obstacles"
  say send
  receive || fail "the agent could not be written to $folder"
  exec 4>&-
  say ready
  exec /proc/self/fd/3 --stdio
}
