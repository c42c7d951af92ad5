import {
  assert,
  assertWaited,
  attention,
  bash,
  LISTENER,
  print,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
} from "../../harness/scenario.js";

sideBySide("the slowdown", () => {
  scenario(
    "a blocked model is slowed and the user is called once; a message ends the wait",
    {
      extensions: LISTENER,
      script: rounds({ report: () => "LOOP_BLOCKED: not able to reach the database" }),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      const fifth = await box.round(5);
      assertWaited(box.requests[5], box.requests[6], 2);
      assertWaited(box.requests[7], fifth, 4);
      assert.match(fifth.instruction, /only whether it still holds/);
      assert.doesNotMatch(fifth.instruction, /shell command|tool call|your tools/);
      await pi.shows(/↻ [67]s/, 5);
      assert.deepEqual(attention(pi), ["idle"]);
      box.model.script = (request) =>
        request.last === "It is up" ? say("Good.") : rounds({ last: 6 })(request);
      const typed = { at: Date.now() };
      await pi.type("It is up");
      assertWaited(typed, await box.round(7), 0);
    },
  );

  for (const [name, command, requests] of [
    ["two calls in turn end the round", (n) => `echo ${n % 2}`, 51],
    ["so does one that fails and prints the clock", () => "date; date +%s%N; echo pid $$; false", 50],
    ["a long round of new results goes on", () => "echo >> n; wc -l n", 71],
  ]) {
    let n = 0;
    scenario(name, { script: () => (++n > 70 ? say("Done.") : bash(command(n))) }, async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --max 1");
      await pi.notice(/--max limit/, 90);
      assert.equal(box.requests.length, requests);
    });
  }

  scenario(
    "one call with one result 50 times ends the round",
    { script: () => bash("true") },
    async (box) => {
      const { code } = await print(box, "/loop Work --max 2");
      assert.deepEqual([code, box.requests.length], [0, 100]);
      assert.match(box.requests[50].last, /^Loop round 2\.[^]*same call with the same result/);
    },
  );
});
