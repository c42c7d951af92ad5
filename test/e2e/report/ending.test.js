// The morning: what happened, what needs the user, and what to do next.
import { PI } from "../../harness/sandbox.js";
import {
  assert,
  bash,
  commitAll,
  count,
  doing,
  print,
  rounds,
  scenario,
  sharedPi,
  sideBySide,
  startPi,
} from "../../harness/scenario.js";
import { startTerminal } from "../../harness/terminal.js";

const FOUND =
  "Did 1.\n**LOOP_NOTE:** The cache leaks.\n- LOOP_NOTE: I assumed UTC.\n```\nLOOP_NOTE: an example\n```";
const report = (n) =>
  n === 1 ? FOUND : n < 12 ? `Did ${n}.\nLOOP_NOTE: I assumed UTC.` : "LOOP_BLOCKED: DATABASE_URL is missing";
const act = (n) => bash(n === 1 ? "rm old" : `echo ${n} > new`);
const files = { old: "1", same: "2" };

sideBySide("the ending", () => {
  scenario(
    "has every note once, the changed files and the block, over handovers and a crash",
    { files, script: rounds({ act, report, last: 3 }) },
    async (box) => {
      let pi = await startPi(box);
      await pi.type("/loop Work --fresh --max 12");
      assert.match((await box.round(4)).text, /latest notes.*\n- Round 1: The cache leaks\./);
      await pi.kill();
      box.model.script = rounds({ act, report });
      pi = await startPi(box, "--continue");
      const ending = await pi.notice(/--max limit/);
      assert.match(
        ending,
        /^The loop is off.*\n.*blocked: DATABASE_URL is missing\n12 rounds, \$2\.40\n\nChanged: new \+1, old -1\n\n.*notes:\n- Round 1: The cache leaks\.\n- Round 1: I assumed UTC\.\n\nNext, once that is resolved: \/loop$/,
      );
      assert.equal(count(await pi.command("/loop status"), "Round 1: "), 2);
      const [{ notes, needs }] = box.custom("pi-loop-result");
      assert.deepEqual(
        [notes, needs],
        [
          [
            { round: 1, text: "The cache leaks." },
            { round: 1, text: "I assumed UTC." },
          ],
          "DATABASE_URL is missing",
        ],
      );
    },
  );

  scenario(
    "fits 80×24, and is on the screen again after pi --continue",
    { files, script: rounds({ act, report }) },
    async (box) => {
      const whole = /The loop is off[^]*DATABASE_URL[^]*Changed: new \+1, old -1[^]*cache leaks[^]*Next, /;
      const first = await startTerminal(box, { rows: 24 });
      await first.type("/loop Work --max 12");
      assert.equal(count(await first.shows(whole), "The loop is off"), 1);
      await first.close();
      await startTerminal(box, { rows: 24, command: [PI, ...box.load, "--continue"], ready: whole });
    },
  );

  scenario(
    "counts no round that was taken back as productive, nor its files as changed",
    { script: doing("touch bad", "touch good", "touch bad") },
    async (box) => {
      commitAll(box);
      const { stderr } = await print(box, '/loop Work --keep-best --check "test ! -f bad" --max 3');
      assert.match(stderr, /\nChanged: good\n[^]*branch of the work: pi -p --continue \/loop-branch\n$/);
      assert.match((await print(box, "/loop status")).stderr, /^Productive +1 round$/m);
    },
  );
});

sideBySide("the last round", () => {
  scenario(
    "is not told that the loop goes on",
    { script: rounds({ report: () => "LOOP_DONE" }) },
    async (box) => {
      await (await sharedPi(box)).type('/loop Work --check "true" --max 3');
      const told = async (n) => (await box.round(n)).instruction.match(/last round\.|loop goes on/g);
      assert.deepEqual([await told(2), await told(3)], [["loop goes on"], ["last round."]]);
    },
  );
});
