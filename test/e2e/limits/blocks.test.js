// A goal that only the user can unblock. A restart ends a wait, which spares these tests five minutes.
import {
  assert,
  attention,
  bash,
  LISTENER,
  CONTROLS,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  startPi,
  until,
} from "../../harness/scenario.js";

const BLOCK = "LOOP_BLOCKED: only the owner can approve the release";
const LOOP = '/loop Publish --check "echo Traceback; false" --until-done';

sideBySide("a block", () => {
  scenario(
    "ends the loop in its fourth round, after two waits and a call",
    { script: () => say(BLOCK), extensions: { ...LISTENER, ...CONTROLS } },
    async (box) => {
      const pi = await startPi(box);
      await pi.type(`${LOOP} --unstick`);
      await pi.shows(/↻ 5\ds/, 2);
      assert.deepEqual(
        [attention(pi), pi.panel[2]],
        [["blocked"], "Needs you: only the owner can approve the release"],
      );
      await pi.type("/do-reload");
      await pi.shows(/↻ 23\ds/, 3);
      await pi.type("/do-reload");
      assert.match(
        await pi.notice(/^The loop is off/),
        /^The loop is off, and needs you: only the owner can approve the release\nNext, once that is resolved: \/loop\n4 rounds, \$0\.40\n\nThe check fails \(exit 1\)\.\n\nNo file has changed[^\n]*$/,
      );
      const [{ reason, needs }] = box.custom("pi-loop-result");
      assert.deepEqual([reason, needs, box.requests.length], ["blocked", BLOCK.slice(14), 4]);
      assert.ok(box.requests.every(({ body }) => !body.tool_choice));
      assert.doesNotMatch(box.requests[3].instruction, /tool|stuck|shell|next step/);
    },
  );

  scenario(
    "is counted anew after a changed file, and after a message",
    { script: rounds({ act: (n) => bash(n < 5 ? `touch ${n}` : "true"), report: () => BLOCK }) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type(LOOP);
      await pi.shows(/↻ 5\ds/, 5);
      await pi.type("/loop");
      await until(() => box.state().row?.round === 7);
      await pi.shows(/↻ 5\ds/, 7);
    },
  );
});
