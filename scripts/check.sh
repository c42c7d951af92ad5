#!/bin/sh
set -eu

# The lone file has to stay short enough to read before a night's run.
most=2500
lines=$(wc -l <index.ts)
if [ "$lines" -gt "$most" ]; then
  echo "index.ts has $lines lines, and may have $most. Move what a plain loop does not need to features/." >&2
  exit 1
fi

tsc
# Only without the features does it show if index.ts uses a field of theirs.
tsc -p tsconfig.lone.json
oxlint --deny-warnings
oxfmt --check
