import { readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import {
  assert,
  doing,
  print,
  rounds,
  scenario,
  sharedPi,
  sideBySide,
  startPi,
  startPrint,
  until,
} from "../../harness/scenario.js";

const WATCH = `/loop Keep it green --watch --check "echo >> ../checks; test ! -f red" --delay 0.3`;
const checks = (box) => (box.peek("../checks") || "").length;
async function moreChecks(box) {
  const before = checks(box);
  await until(() => checks(box) >= before + 3);
}

sideBySide("--watch", () => {
  scenario(
    "green costs no request and no entry; red gets rounds; a crash and a stop work",
    { script: doing("true", "rm red") },
    async (box) => {
      let pi = await startPi(box);
      assert.match(await pi.command("/loop Work --watch"), /needs --check/);
      assert.match(await pi.command(`${WATCH} --until-done`), /does not go with --until-done/);
      await pi.type(WATCH);
      await pi.shows(/^∞ loop watching ↻ 1s$/);
      assert.equal(pi.panel[1], "check ✓");
      const stored = () => readFileSync(box.sessionFiles()[0], "utf8");
      const before = stored();
      await moreChecks(box);
      assert.deepEqual([stored(), box.requests.length], [before, 0]);

      box.write({ red: "" });
      await pi.shows(/watching/, 2);
      await pi.kill();
      pi = await startPi(box, "--continue");
      await moreChecks(box);
      await pi.shows(/watching/, 2);
      assert.equal(box.requests.length, 4);
      assert.match(await pi.command("/loop-off"), /you stopped it/);
    },
  );

  scenario(
    "headless, it prints a line only when the state changes, and --max-time holds",
    { script: doing("rm red") },
    async (box) => {
      const run = await startPrint(box, WATCH);
      await moreChecks(box);
      box.write({ red: "" });
      await box.request(2);
      await moreChecks(box);
      assert.deepEqual(run.stderr.match(/^The check.*|^∞ loop #\d/gm), [
        "The check passes: watching.",
        "The check fails: working.",
        "∞ loop #1",
        "The check passes: watching.",
      ]);
      await run.kill("SIGTERM");
      const { code, stderr } = await print(box, `/loop Watch --watch --check "true" --max-time 2s`);
      assert.deepEqual([code, box.requests.length], [0, 2]);
      assert.match(stderr, /--max-time limit/);
    },
  );

  scenario(
    "after a wait the check runs again, and that run is no round's score",
    { files: { red: "" }, script: rounds() },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type(
        `/loop Work --until-done --delay 4 --check 'echo >> n; echo SCORE: $(wc -l < n); test ! -f red'`,
      );
      assert.match((await box.round(2)).instruction, /> SCORE: 3\n\nScore: 2 /);
      await pi.shows(/↻/, 2);
      rmSync(join(box.project, "red"));
      await pi.notice(/goal is met/);
      assert.equal(box.requests.length, 4);
    },
  );
});
