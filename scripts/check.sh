#!/bin/sh
set -eu

# The lone file has to stay short enough to read before a night's run.
most=2491
lines=$(wc -l <index.ts)
if [ "$lines" -gt "$most" ]; then
  echo "index.ts has $lines lines, and may have $most. Move what a plain loop does not need to features/." >&2
  exit 1
fi

# The folders of features/ are layers. .oxlintrc.json says which may import which, so it has to know each.
for path in features/*; do
  name=${path#features/}
  if [ "$name" != index.ts ] && ! grep -qE "features/$name/|[(|]$name[)]" .oxlintrc.json; then
    echo "$path is in no layer. Move it into one, or give its folder a place in .oxlintrc.json." >&2
    exit 1
  fi
done

tsc
# Only without the features does it show if index.ts uses a field of theirs.
tsc -p tsconfig.lone.json
oxlint --deny-warnings
oxfmt --check
