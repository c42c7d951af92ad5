import { readFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../../harness/sandbox.js";
import { assert, count, rounds, scenario, sideBySide, startPi, tool, until } from "../../harness/scenario.js";

const files = { notes: "One line.\n" };
const reading = (last) => rounds({ last, act: (n) => tool("read", { path: "notes", limit: n }) });
const range = (first, last) => Array.from({ length: last - first + 1 }, (_, i) => first + i);
const tableOf = (report) => [...report.matchAll(/^(\d+) .*Did \1\.$/gm)].map(([, round]) => Number(round));

/** An extension that runs after pi-loop's handler, once: at the boundary before round 13. */
const beforeRound13 = (body) => ({
  "other.js": `export default (pi) => pi.on("agent_before_settle", async (event, ctx) => {
    if (event.entries.at(-1)?.details?.round === 13) { ${body} }
  });`,
});

sideBySide("a long run", () => {
  scenario(
    "has a state entry in every round, and loses nothing to kill -9",
    { files, script: reading(24) },
    async (box) => {
      let pi = await startPi(box);
      await pi.type("/loop Work --max 26");
      await box.round(25);
      await pi.kill();
      const stored = box.custom("pi-loop-state").flatMap(({ iteration }) => iteration || []);
      assert.deepEqual(stored, range(1, 25));

      box.model.script = reading(Infinity);
      pi = await startPi(box, "--continue");
      await pi.notice(/resumed, with 24 rounds and \$4\.80/);
      await pi.notice(/--max limit/);
      const report = await pi.command("/loop status");
      assert.deepEqual(tableOf(report), range(17, 26));
      assert.match(report, /16 more in \/loop status all/);
      assert.deepEqual([box.state().phase, box.state().iteration], ["off", 26]);
    },
  );

  scenario(
    "an instruction that is stored after a stop does not undo the stop",
    {
      files,
      script: reading(Infinity),
      extensions: beforeRound13(`ctx.ui.notify("held");
        await new Promise((done) => pi.events.on("release", done));`),
    },
    async (box) => {
      box.write({
        "release.js": `export default (pi) =>
          pi.registerCommand("release", { handler: async () => pi.events.emit("release") });`,
      });
      let pi = await startPi(box, "-e", "release.js");
      await pi.type("/loop Work");
      await pi.notice(/held/);
      await pi.type("/loop-off-now");
      await pi.type("/release");
      await until(() => box.entries().some(({ details }) => details?.round === 13));
      await pi.notice(/The loop is off/);
      await pi.kill();

      pi = await startPi(box, "--continue");
      await box.staysQuiet(3);
      const report = await pi.command("/loop status");
      assert.match(report, /^Loop +off/);
      assert.deepEqual(tableOf(report), range(3, 12));
    },
  );

  scenario(
    "a round is not lost with an instruction that another extension drops",
    { files, script: reading(14), extensions: beforeRound13("return { entries: [], continue: false };") },
    async (box) => {
      let pi = await startPi(box);
      await pi.type("/loop Work");
      await box.round(15);
      await pi.kill();
      assert.equal(count(box.requests.at(-1).text, "Loop round"), 15);
      pi = await startPi(box, "--continue");
      assert.deepEqual(tableOf(await pi.command("/loop status")), range(5, 14));
    },
  );

  const stored = readFileSync(join(ROOT, "test/fixtures/state-in-instructions.jsonl"), "utf8");
  scenario(
    "a session whose instructions hold its state opens whole",
    { files, script: reading(Infinity) },
    async (box) => {
      box.write({ "../old.jsonl": stored.replaceAll("/project", box.project) });
      const pi = await startPi(box, "--session", "../old.jsonl");
      await pi.notice(/resumed, with 13 rounds/);
      await pi.notice(/--max limit/);
      assert.deepEqual(tableOf(await pi.command("/loop status")), range(6, 15));
      assert.deepEqual(
        box.requests.map(({ round }) => round),
        [14, 14, 15, 15],
      );
    },
  );

  scenario("an instruction whose state is damaged keeps the loop off", { files }, async (box) => {
    const damaged = stored.replace(/("state":"\{)(?![^]*"state":")/, "$1{");
    box.write({ "../old.jsonl": damaged.replaceAll("/project", box.project) });
    const pi = await startPi(box, "--session", "../old.jsonl");
    await pi.notice(/damaged/);
    await box.staysQuiet(3);
  });
});
