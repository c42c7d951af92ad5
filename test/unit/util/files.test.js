import assert from "node:assert/strict";
import { mkdirSync, mkdtempSync, rmSync, symlinkSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import test from "node:test";
import { isBelow, isInside, isSamePath } from "../../../features/util/files.ts";
import { table } from "../../harness/states.js";

table(
  "a path is below a folder, and not below one whose name only begins alike",
  (path) => isBelow("/work/app", path),
  [
    ["/work/app", true],
    ["/work/app/src/a.js", true],
    ["/work/app-old/a.js", false],
    ["/work/app/../other", false],
  ],
);

test("paths are compared by their true names, even where the file is yet to be made", (t) => {
  const root = mkdtempSync(join(tmpdir(), "pi-loop-"));
  t.after(() => rmSync(root, { recursive: true }));
  const [project, link] = [join(root, "project"), join(root, "link")];
  mkdirSync(project);
  symlinkSync(project, link);
  symlinkSync(root, join(project, "out"));
  assert.ok(isSamePath(join(link, "new.md"), join(project, "new.md")));
  assert.deepEqual([isInside(link, "new.md"), isInside(link, "out/new.md")], [true, false]);
});
