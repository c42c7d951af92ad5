// Times a checkpoint beside `git add -A && git commit`, on the same changes in two equal repositories.
import { execFileSync } from "node:child_process";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { internals } from "../index.ts";
import { commitAll } from "../test/harness/git.js";
import { sleep } from "../test/harness/wait.js";
import { median, timed } from "./measure.js";

const [CHANGED, FOLDERS, ROUNDS] = [10, 100, 45];
const CHAIN = "refs/pi-loop/bench";
const sessionManager = { getSessionId: () => "bench", getSessionFile: () => undefined };

const pathOf = (project, i) => join(project, `${i % FOLDERS}`, `${i}.txt`);

function createRepository(size) {
  const project = mkdtempSync(join(tmpdir(), "pi-loop-bench-"));
  for (let i = 0; i < FOLDERS; i++) mkdirSync(join(project, `${i}`));
  for (let i = 0; i < size; i++) writeFileSync(pathOf(project, i), `File ${i % 997}\n`);
  const box = { project, env: { PATH: process.env.PATH } };
  return { ...box, git: commitAll(box) };
}

/** Medians in ms: git's commit, the checkpoint after a round, and that with the snapshot before the round. */
export async function checkpointTimes(size) {
  const [plain, looped] = [createRepository(size), createRepository(size)];
  // Git reads again every file that is as new as its index.
  await sleep(1100);
  for (const { git } of [plain, looped]) git("status");
  const repository = await internals.Repository.open({ cwd: looped.project, sessionManager });
  const times = { git: [], after: [], both: [] };
  for (let round = 0; round < ROUNDS; round++) {
    let start;
    const before = await timed(async () => {
      start = await repository.snapshot(true);
      await repository.commit(CHAIN, start, "Before");
    });
    for (let i = 0; i < CHANGED; i++) {
      for (const { project } of [plain, looped])
        writeFileSync(pathOf(project, round * CHANGED + i), `Round ${round}\n`);
    }
    const command = "git add -A && git -c gc.auto=0 commit -qm Round";
    times.git.push(
      await timed(() => execFileSync("sh", ["-c", command], { cwd: plain.project, env: plain.env })),
    );
    const after = await timed(async () => {
      const end = await repository.snapshot(false);
      await repository.diff(start, end);
      await repository.commit(CHAIN, end, "Round");
    });
    times.after.push(after);
    times.both.push(before + after);
  }
  for (const { project } of [plain, looped]) rmSync(project, { recursive: true });
  return Object.fromEntries(Object.entries(times).map(([name, values]) => [name, median(values)]));
}
