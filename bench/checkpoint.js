// Times a checkpoint beside `git add -A && git commit`, on the same changes in two equal repositories.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { SessionManager } from "@earendil-works/pi-coding-agent";
import { ChangeRecord } from "../features/changes/record.ts";
import { WorkingTree } from "../features/git/working-tree.ts";
import { INITIAL } from "../features/policy/stored.ts";
import { patched } from "../features/rounds/state.ts";
import { service } from "../features/util/service.ts";
import { commitAll } from "../test/harness/git.js";
import { sleep } from "../test/harness/wait.js";
import { median, timed } from "./measure.js";

const [CHANGED, FOLDERS, ROUNDS] = [10, 100, 45];

const pathOf = (project, i) => join(project, `${i % FOLDERS}`, `${i}.txt`);

function createRepository(size) {
  const project = mkdtempSync(join(tmpdir(), "pi-loop-bench-"));
  for (let i = 0; i < FOLDERS; i++) mkdirSync(join(project, `${i}`));
  for (let i = 0; i < size; i++) writeFileSync(pathOf(project, i), `File ${i % 997}\n`);
  const box = { project, env: { PATH: process.env.PATH } };
  return { ...box, git: commitAll(box) };
}

/** Medians in ms: git's commit, the checkpoint after a round, that with the snapshot before the round, and what a shell call and an edit add. */
export async function checkpointTimes(size, options = { checkpoint: true }) {
  const [plain, looped] = [createRepository(size), createRepository(size)];
  // Both read again every file that is very new.
  await sleep(2100);
  for (const { git } of [plain, looped]) git("status");
  const sessionManager = SessionManager.inMemory(looped.project);
  const display = { say: console.error, warn: console.error, warnOnce() {}, isNews: () => true };
  process.env.PI_CODING_AGENT_DIR = join(looped.project, ".git/agent");
  const store = {
    rounds: () => [],
    state: { ...INITIAL, options, owner: { session: "bench" }, betweenCalls: true },
  };
  const loop = { ctx: { cwd: looped.project, sessionManager }, display, store };
  const [record, tree] = [service(loop, ChangeRecord), new WorkingTree(loop)];
  await record.begin(false);
  const perform = async (name, file) => {
    const { state } = store;
    const patch = await (name === "commit"
      ? tree.perform(state, (files) => files.commit())
      : tree[name](state, file));
    store.state = patched(state, patch);
  };
  const times = { git: [], after: [], both: [], call: [], edit: [] };
  for (let round = 0; round < ROUNDS; round++) {
    Object.assign(store.state, { open: false, tree: null, outcome: null, found: {} });
    const before = await timed(() => perform("begin"));
    Object.assign(store.state, { open: true, iteration: round + 1 });
    const beforeCall = await timed(() => perform("beforeCall"));
    for (let i = 0; i < CHANGED; i++) {
      for (const { project } of [plain, looped])
        writeFileSync(pathOf(project, round * CHANGED + i), `Round ${round}\n`);
    }
    times.call.push(beforeCall + (await timed(() => perform("afterCalls"))));
    const edited = pathOf(looped.project, round * CHANGED);
    const beforeEdit = await timed(() => perform("beforeCall", edited));
    for (const { project } of [plain, looped])
      writeFileSync(pathOf(project, round * CHANGED), `Edit ${round}\n`);
    times.edit.push(beforeEdit + (await timed(() => perform("afterCalls"))));
    store.state.outcome = {};
    const command = "git add -A && git -c gc.auto=0 commit -qm Round";
    times.git.push(
      await timed(() => execFileSync("sh", ["-c", command], { cwd: plain.project, env: plain.env })),
    );
    const after = await timed(async () => {
      for (const name of ["look", "countFiles", ...(options.checkpoint ? ["commit"] : [])])
        await perform(name);
    });
    assert.equal(store.state.found.files, CHANGED);
    times.after.push(after);
    times.both.push(before + after);
  }
  tree.forget();
  for (const { project } of [plain, looped]) rmSync(project, { recursive: true });
  return Object.fromEntries(Object.entries(times).map(([name, values]) => [name, median(values)]));
}
