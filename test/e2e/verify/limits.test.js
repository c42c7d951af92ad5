// The loop never runs outside its limits. When in doubt it stays off, and says why.
import {
  assert,
  isRunning,
  print,
  rounds,
  scenario,
  sideBySide,
  startPrint,
  until,
} from "../../harness/scenario.js";

sideBySide("limits", () => {
  scenario(
    "with nothing to resume it exits 2; after Ctrl+C in the first check it resumes the goal and its limits",
    { script: rounds() },
    async (box) => {
      const { code, stderr } = await print(box, "--continue", "/loop");
      assert.deepEqual([code, box.requests.length], [2, 0]);
      assert.match(stderr, /no saved loop/);

      const run = await startPrint(
        box,
        `/loop The real goal --max 1 --check "test -f ran || { touch ran; sleep 600; }"`,
      );
      await until(() => box.peek("ran") === "");
      assert.equal(await run.kill("SIGINT"), 130);
      assert.equal((await print(box, "--continue", "/loop")).code, 0);
      assert.equal(box.requests.length, 2);
      assert.match(box.requests[0].instruction, /The real goal/);
    },
  );

  const daemon = "(while :; do echo log; sleep 0.05; done) & echo $! > pid";
  scenario(
    "a check is over when its own process exits, whatever a daemon prints",
    { script: rounds() },
    async (box) => {
      const { code, stderr } = await print(
        box,
        `/loop Work --until-done --check '${daemon}; test $LOOP_ROUND = 1'`,
      );
      assert.deepEqual([code, box.requests.length], [0, 2], stderr);
      await until(() => !isRunning(box.peek("pid")));

      const late = await print(
        box,
        `/loop Work --until-done --max-time 2s --check 'setsid sh -c "${daemon}"; sleep 600'`,
      );
      assert.deepEqual([late.code, box.requests.length], [3, 2]);
    },
  );
});
