#!/bin/sh
# The host's side of a deployment; see deploy.h. A shell reads this from its standard input, and
# the braces make it read to the end before it says anything.
{
  say() { echo "sonde-deploy $*"; }

  # Whether the folder has room, and lets a program run.
  try_folder() {
    file=$1/.sonded-$secret
    (umask 077 && set -C && echo 'exit 0' >"$file") || return
    chmod 700 "$file" && "$file" && dd if=/dev/zero bs="$size" count=1 >"$file" && return
    rm -f "$file"
    return 1
  }

  # From here on the file has no name, so nothing is left however this ends.
  open_file() {
    for folder in "$TMPDIR" "$XDG_RUNTIME_DIR" /tmp /dev/shm /var/tmp "$HOME"; do
      if [ -n "$folder" ] && try_folder "$folder" 2>/dev/null; then
        exec 4>"$file"
        exec 3<"$file"
        rm -f "$file"
        return
      fi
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
  open_file ||
    fail "none of \$TMPDIR, \$XDG_RUNTIME_DIR, /tmp, /dev/shm, /var/tmp and \$HOME can take" \
      "$size bytes and run a program (they are missing, read-only, full or noexec)"
  say send
  receive || fail "the agent could not be written to $folder"
  exec 4>&-
  say ready
  exec /proc/self/fd/3 --stdio
}
