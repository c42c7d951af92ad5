import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import test from "node:test";
import { Worker } from "node:worker_threads";
import { Repository } from "../../../features/git/repository.ts";

const MOVES = 5000;

/** It fails if something has taken the place of the folder meanwhile. */
const MOVER = `
  const { renameSync } = require("node:fs");
  const { home, away, over } = require("node:worker_threads").workerData;
  try {
    for (let i = 0; i < ${MOVES}; i++) {
      renameSync(home, away);
      renameSync(away, home);
    }
  } finally {
    Atomics.store(over, 0, 1);
  }`;

test("a .git that is moved away at any moment is not made again, so it can be moved back", async (t) => {
  const cwd = mkdtempSync(join(tmpdir(), "pi-loop-"));
  t.after(() => rmSync(cwd, { recursive: true }));
  execFileSync("git", ["init", "-q"], { cwd });
  const repository = await Repository.open({ cwd, sessionManager: { getSessionId: () => "session" } });
  const over = new Int32Array(new SharedArrayBuffer(4));
  const workerData = { home: join(cwd, ".git"), away: join(cwd, "away"), over };
  const mover = new Worker(MOVER, { eval: true, workerData });
  await once(mover, "online");
  while (!Atomics.load(over, 0)) repository.privatePath("journal");
  await once(mover, "exit");
  assert.equal(repository.privatePath("journal"), join(repository.folder, "journal"));
  assert.ok(existsSync(repository.folder));
});
