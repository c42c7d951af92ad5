// What a round did is settled once: nothing that comes later changes it.
import {
  assert,
  bash,
  doing,
  HANG,
  held,
  pair,
  print,
  rows,
  say,
  scenario,
  sideBySide,
  sharedPi,
  startPi,
  steps,
  write,
} from "../../harness/scenario.js";

sideBySide("a round's outcome", () => {
  scenario(
    "the round that spends the last money is checked, however slow the check",
    { script: doing("touch done") },
    async (box) => {
      const { code, stderr } = await print(
        box,
        `/loop Work --until-done --max-cost 0.1 --check "sleep 1; test -f done"`,
      );
      assert.deepEqual([code, box.requests.length], [0, 1], stderr);
    },
  );

  const reply = held();
  scenario(
    "/loop-off has the last round checked",
    { script: steps(bash("touch done"), reply) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type(`/loop Work --until-done --check "sleep 1; test -f done"`);
      await box.request(2);
      await pi.type("/loop-off");
      reply.release(say("Done."));
      await pi.notice(/goal is met/);
    },
  );

  const worker = steps(bash("touch work"), say("LOOP_DONE"), write("aside", "x"), say("An answer."));
  const reviewer = steps(HANG, say("PASS"));
  scenario(
    "a question during the review loses no claim, and is not the round's work",
    { script: pair(worker, reviewer) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --until-done --review judge");
      await box.request(3);
      await pi.type("A question");
      await pi.notice(/goal is met/);
      assert.deepEqual(
        rows(box).map(({ report, files }) => [report, files]),
        [["Change work", 1]],
      );
      assert.match(box.requests.at(-1).last, /final report\nLOOP_DONE/);
    },
  );

  scenario(
    "the note on a hung tool outlives a side conversation and a crash",
    { script: steps(bash("sleep 600"), say("An answer.")) },
    async (box) => {
      const pi = await startPi(box);
      await pi.type(`/loop Work --step-timeout 1 --check "test $LOOP_ROUND = 0 -o -f go || sleep 600"`);
      await pi.shows(/checking/, 1);
      await pi.type("A question");
      await box.request(2);
      await pi.idle();
      await pi.kill();
      box.write({ go: "" });
      await startPi(box, "--continue");
      assert.match((await box.round(2)).instruction, /hung and was aborted/);
    },
  );
});
