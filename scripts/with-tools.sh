#!/bin/sh
# Runs a command with a Node that can run Pi and with the pinned dependencies, fetching what is missing.
set -eu
cd "$(dirname "$0")/.."

node_is_recent() {
  node -e 'const [major, minor] = process.versions.node.split(".").map(Number);
    process.exit(major > 22 || (major === 22 && minor >= 19) ? 0 : 1)' 2>/dev/null
}

if ! node_is_recent; then
  if [ ! -x .node/bin/node ]; then
    if ! command -v micromamba >/dev/null; then
      echo "Pi needs Node 22.19 or later. Install it from https://nodejs.org and run this again." >&2
      exit 1
    fi
    echo "Pi needs Node 22.19 or later: fetching it from conda-forge into .node/" >&2
    micromamba create -q -y -p "$PWD/.node" -c conda-forge 'nodejs>=22.19,<23' >&2 </dev/null
  fi
  PATH="$PWD/.node/bin:$PATH"
fi

if [ ! -x node_modules/.bin/pi ] || [ package-lock.json -nt node_modules/.package-lock.json ]; then
  npm ci --include=dev >&2 </dev/null
fi

PATH="$PWD/node_modules/.bin:$PATH"
export PATH
exec "$@"
