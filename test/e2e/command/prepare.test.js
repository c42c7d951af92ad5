import {
  assert,
  bash,
  print,
  say,
  scenario,
  sideBySide,
  sharedPi,
  steps,
  until,
  write,
} from "../../harness/scenario.js";

sideBySide("--prepare", () => {
  scenario(
    "one run with its own model writes the files and prints a command that works",
    {
      script: steps(
        write("GOAL.md", "Make done"),
        write("check.sh", "test -f done\n"),
        say("Ready."),
        bash("touch done"),
        say("Made."),
      ),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Make it so --prepare --model strong --max 9");
      const next = /^\/loop .*/m.exec(await pi.notice(/then run/))[0];
      assert.equal(next, '/loop --check "bash check.sh" --until-done --max 9 --file GOAL.md');
      assert.match(box.requests[0].last, /Make it so[^]*GOAL\.md: the objective, non-goals[^]*update it/);
      assert.deepEqual([box.state().phase, await pi.modelId(), pi.statuses.length], ["off", "worker", 0]);
      await box.staysQuiet(2);

      await pi.type(next);
      await pi.notice(/goal is met/);
      assert.deepEqual(box.requests.map(({ model }) => model[0]).join(""), "sssww");
      assert.match(box.requests[3].instruction, /Make it so[^]*specification in GOAL\.md/);
    },
  );

  scenario("it can be stopped, and is refused while the loop is on", { script: steps() }, async (box) => {
    const pi = await sharedPi(box);
    await pi.type("/loop Work --prepare --model strong");
    await box.request(1);
    await pi.type("/loop-off-now");
    await pi.notice(/ended before GOAL\.md was ready/);
    await until(async () => (await pi.modelId()) === "worker");
    await pi.type("/loop --file off");
    assert.match(await pi.command("/loop prepare"), /needs the loop off/);
  });

  scenario(
    "headless, it waits for the run and honours --file",
    { script: steps(write("SPEC.md", "x"), say("Ready.")) },
    async (box) => {
      const { code, stderr } = await print(box, "/loop Work --prepare --file SPEC.md");
      assert.equal(code, 0);
      assert.match(stderr, /^\/loop --until-done --file SPEC\.md$/m);
    },
  );
});
