// Starting Pi costs most of a test's processor time. Scenarios that test no start or restart hand theirs on.
import { randomUUID } from "node:crypto";
import { mkdirSync, mkdtempSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { startPiNow } from "./pi.js";
import { heavy } from "./wait.js";

/** The Pis that no scenario is using. Each keeps the extensions and the variables that it was started with. */
const spare = new Set();
const cleanups = [];

after(async () => {
  for (const cleanup of cleanups.toReversed()) await cleanup();
});

/** Pi's folder is fixed as it starts, so it gets a link, which then leads to each sandbox's in turn. */
async function start(box, kind) {
  const folder = mkdtempSync(join(tmpdir(), "pi-loop-shared-"));
  cleanups.push(() => rmSync(folder, { recursive: true }));
  const link = join(folder, "agent");
  symlinkSync(box.home, link);
  const env = { ...box.env, HOME: folder, PI_CODING_AGENT_DIR: link };
  const host = { project: folder, env, load: box.load, cleanups, errors: [] };
  return { kind, link, host, pi: await startPiNow(host, "--no-session") };
}

/** A Pi in RPC mode, on an empty session in the sandbox's project and with its settings. */
export function sharedPi(box) {
  return heavy(async () => {
    const kind = JSON.stringify([box.load, { ...box.env, HOME: "", PI_CODING_AGENT_DIR: "" }]);
    const shared = spare.values().find((each) => each.kind === kind) ?? (await start(box, kind));
    spare.delete(shared);
    const { link, host, pi } = shared;
    rmSync(link);
    symlinkSync(box.home, link);
    const header = {
      type: "session",
      version: 3,
      id: randomUUID(),
      timestamp: new Date(),
      cwd: box.cwd ?? box.project,
    };
    const sessionPath = join(box.home, "sessions/shared.jsonl");
    mkdirSync(join(sessionPath, ".."), { recursive: true });
    writeFileSync(sessionPath, `${JSON.stringify(header)}\n`);
    host.errors = box.errors ??= [];
    await pi.ask("switch_session", { sessionPath });
    box.cleanups.push(async () => {
      if (!(await pi.send("prompt", { message: "/loop-off-now" })).success) return;
      await pi.esc();
      if (pi.status === undefined) spare.add(shared);
    });
    return Object.assign(pi, { notices: [], statuses: [], panels: [], onEvent: undefined });
  });
}
