import {
  assert,
  bash,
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
} from "../harness/scenario.js";

sideBySide("headless", () => {
  scenario(
    "a limit exits 0, with a line of progress a round; JSON mode keeps stdout to JSON",
    { script: rounds() },
    async (box) => {
      const { code, stdout, stderr } = await print(box, "--mode", "json", "/loop\nWork --max 2");
      assert.equal(code, 0);
      assert.deepEqual(stderr.match(/^∞.*/gm), ["∞ loop #1/2 · 1 tool", "∞ loop #2/2 · 1 tool"]);
      assert.ok(
        stdout
          .trim()
          .split("\n")
          .map(JSON.parse)
          .some(({ type }) => type === "agent_settled"),
      );
    },
  );

  scenario("a refusal exits 2", { script: steps() }, async (box) => {
    const { code, stderr } = await print(box, "/loop Work --max-time 30");
    assert.deepEqual([code, box.requests.length], [2, 0]);
    assert.match(stderr, /unit/);
  });

  scenario(
    "a limit before --until-done exits 3, but a check that the last round turns green exits 0",
    { script: rounds({ act: (n) => bash(`touch ${n}`) }) },
    async (box) => {
      assert.equal((await print(box, `/loop Work --check "test -f 4" --until-done --max 2`)).code, 3);
      const { code, stdout, stderr } = await print(box, "--continue", "/loop");
      assert.equal(code, 0);
      assert.match(stderr, /goal is met/);
      assert.equal(stdout, "Did 4.\n");
    },
  );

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
      assert.match(stderr, /\/compact/);
    },
  );

  scenario(
    "a wrong key exits 1 after three tries, and stays resumable",
    { script: () => fail(401, "Invalid API key") },
    async (box) => {
      const { code, stderr } = await print(box, "/loop Work");
      assert.deepEqual([code, box.requests.length, box.state().phase], [1, 3, "running"]);
      assert.match(stderr, /cannot be reached.*\n.*Invalid API key/);
    },
  );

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
      assert.equal((await print(box, "--continue", "/loop")).code, 0);
      assert.deepEqual(
        box.requests.filter(({ afterTool }) => afterTool).map(({ round }) => round),
        [1, 2, 3],
      );
    },
  );
});
