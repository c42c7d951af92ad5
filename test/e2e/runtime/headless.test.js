import {
  assert,
  bash,
  count,
  fail,
  isRunning,
  print,
  rounds,
  say,
  scenario,
  sideBySide,
  startPrint,
  steps,
  until,
} from "../../harness/scenario.js";

sideBySide("headless", () => {
  // The longest test of all, so it starts first.
  scenario(
    "a round that lasts prints a line each minute",
    { script: steps(bash("sleep 600")) },
    async (box) => {
      const run = await startPrint(box, "/loop Work");
      await until(() => run.stderr.includes("round 1, 1m: bash sleep 600"), 90);
      assert.equal(count(run.stderr, "sleep 600"), 1);
    },
  );

  scenario(
    "a limit exits 0, with a line of progress a round; JSON mode streams the result",
    { script: rounds() },
    async (box) => {
      const { code, stdout, stderr } = await print(box, "--mode", "json", "/loop\nWork --max 2");
      assert.equal(code, 0);
      assert.deepEqual(stderr.replace(/\d+s,/g, "Ns,").match(/^∞.*/gm), [
        "∞ loop #1/2 · 1 tool · took Ns, $0.20 · Did 1.",
        "∞ loop #2/2 · 1 tool · took Ns, $0.20 · Did 2.",
      ]);
      const events = stdout.trim().split("\n").map(JSON.parse);
      const results = events.filter(({ entry }) => entry?.customType === "pi-loop-result");
      assert.equal(results.length, 1);
      const { seconds, ...result } = results[0].entry.data;
      assert.deepEqual(result, {
        reason: "rounds",
        met: false,
        rounds: 2,
        cost: 0.4,
        doubts: [],
        blocks: [],
        notes: [],
      });
      assert.equal(typeof seconds, "number");
    },
  );

  scenario("a refusal exits 2", { script: steps() }, async (box) => {
    const { code, stderr } = await print(box, "/loop Work --max-time 30");
    assert.deepEqual([code, box.requests.length], [2, 0]);
    assert.match(stderr, /unit/);
  });

  scenario("a limit that aborts a round still exits 0", { script: () => bash("true") }, async (box) => {
    assert.equal((await print(box, "/loop Work --max-cost 0.2")).code, 0);
    assert.equal(box.requests.length, 2);
  });

  scenario(
    "an overflow that is not cured exits 1",
    { script: () => fail(400, "prompt is too long") },
    async (box) => {
      const { code, stderr } = await print(box, "/loop Work");
      assert.equal(code, 1);
      assert.match(stderr, /even a fresh context does not fit/);
    },
  );

  scenario(
    "a wrong key exits 1 after three tries, and stays resumable",
    { script: () => fail(401, "Invalid API key") },
    async (box) => {
      const { code, stderr } = await print(box, "/loop Work");
      assert.deepEqual([code, box.requests.length, box.state().phase], [1, 3, "running"]);
      assert.match(stderr, /cannot be reached.*\n+.*Invalid API key/);
    },
  );

  for (const [status, text] of [
    [400, "Your credit balance is too low."],
    [402, "Payment required"],
  ]) {
    scenario(
      `a ${status} for want of credit exits 1 after three tries`,
      { script: () => fail(status, text) },
      async (box) => {
        const { code, stderr } = await print(box, "/loop Work");
        assert.deepEqual([code, box.requests.length, box.state().phase], [1, 3, "running"]);
        assert.ok(stderr.includes(text));
      },
    );
  }

  for (const [name, start] of [
    ["a rate limit is waited out", [fail(429, "Slow down")]],
    ["an outage after a good reply is waited out", [bash("true"), fail(500, "Down")]],
  ]) {
    scenario(name, { script: steps(...start, fail(500, "Down"), fail(500, "Down")) }, async (box) => {
      const run = await startPrint(box, "/loop Work");
      await until(() => /↻ 20s · 500/.test(run.stderr) || run.exited);
      await box.staysQuiet(1);
      assert.ok(!run.exited, run.stderr);
    });
  }

  scenario(
    "SIGINT and SIGTERM leave it resumable with no new allowance, and another prompt leaves it alone",
    { script: rounds({ last: 1 }) },
    async (box) => {
      let run = await startPrint(box, "/loop Work --max 3");
      await box.round(2);
      assert.equal(await run.kill("SIGINT"), 130);

      box.model.script = steps(say("Four."));
      const answer = await print(box, "--continue", "What is 2 + 2?");
      assert.deepEqual([answer.code, answer.stdout, box.state().phase], [0, "Four.\n", "running"]);
      assert.equal(box.requests.at(-1).instructions.length, 0);

      box.model.script = steps(bash("echo $$ > pid; sleep 600"));
      run = await startPrint(box, "--continue", "/loop");
      const pid = await until(() => box.peek("pid"));
      assert.equal(await run.kill("SIGTERM"), 143);
      assert.ok(!isRunning(pid));

      box.model.script = rounds();
      const { code, stderr } = await print(box, "--continue", "/loop");
      assert.equal(code, 0);
      assert.match(stderr, /^The loop is resumed, with 1 round and \$0\.40 so far/);
      assert.deepEqual(stderr.match(/^∞ loop #\d/gm), ["∞ loop #2", "∞ loop #3"]);
      assert.deepEqual(
        box.requests.filter(({ afterTool }) => afterTool).map(({ round }) => round),
        [1, 2, 3],
      );

      const status = await print(box, "--continue", "/loop status");
      assert.deepEqual([status.code, status.stdout], [0, ""]);
      assert.match(status.stderr, /Last stop +the --max limit/);
    },
  );
});
