import {
  assert,
  assertWaited,
  bash,
  fail,
  HANG,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  startPi,
  steps,
  tool,
  until,
} from "../../harness/scenario.js";

const reports = (box) => box.requests.filter(({ afterTool }) => afterTool).map(({ round }) => round);

sideBySide("options and limits", () => {
  scenario(
    "options merge while on, stay with /loop, and reset with a new goal",
    { files: { "my spec.md": "" }, script: steps() },
    async (box) => {
      const pi = await sharedPi(box);
      assert.match(
        await pi.command(`/loop Build --release --max 5 --file "my spec.md" --model strong`),
        /goal text: --release[^]*Goal: Build --release\nOptions: --max 5 --file "my spec\.md" --model scripted\/strong$/,
      );
      const first = await box.request(1);
      assert.equal(first.model, "strong");
      assert.match(first.instruction, /Read the specification in my spec\.md/);

      await pi.ask("set_model", { provider: "scripted", modelId: "free" });
      assert.match(
        await pi.command("/loop --max-cost 2 --file off --model off"),
        /Options: --max 5 --max-cost 2$/,
      );
      assert.equal(await pi.modelId(), "free");
      await pi.type("/loop-off-now");
      assert.match(await pi.command("/loop resume"), /Goal: Build --release\nOptions: --max 5 --max-cost 2$/);
      await pi.type("/loop-off-now");
      assert.match(await pi.command("/Loop Something else"), /Goal: Something else\nIt has no limit/);
    },
  );

  const work = rounds();
  let trouble = [];
  scenario(
    "--max counts answered rounds: a retry uses none, a crash renews none, and /loop grants it again",
    { script: (request) => (request.round === 2 && trouble.shift()) || work(request) },
    async (box) => {
      trouble = [fail(500, "Down"), HANG];
      let pi = await startPi(box);
      await pi.type("/loop Work --max 3");
      await box.request(4);
      await pi.kill();
      pi = await startPi(box, "--continue");
      await pi.notice(/--max limit/);
      assert.deepEqual(reports(box), [1, 2, 3]);
      await pi.type("/loop");
      await until(() => box.state().phase === "off");
      assert.deepEqual(reports(box), [1, 2, 3, 4, 5, 6]);
      assert.ok(pi.panels.some((lines) => /^Round 4 .* 3 rounds left of --max$/.test(lines?.[0])));
    },
  );

  const finisher = `export default (pi) => pi.registerTool({ name: "finish", label: "", description: "finish",
    parameters: { type: "object", properties: {} }, execute: async () => ({ content: [], terminate: true }) });`;
  scenario(
    "a round that a tool ends counts too",
    { extensions: { "finish.js": finisher }, script: () => tool("finish", {}) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --max 2");
      await pi.notice(/--max limit/, 10);
      assert.equal(box.requests.length, 2);
    },
  );

  scenario("cost and time stop one endless round", { script: () => bash("true") }, async (box) => {
    const pi = await sharedPi(box);
    await pi.type("/loop Work --max-cost 0.3");
    await pi.notice(/--max-cost limit/);
    await box.staysQuiet(1);
    assert.equal(box.requests.length, 3);

    for (const script of [
      () => bash("sleep 600"),
      () => HANG,
      () => fail(429, "Wait", { "retry-after": "600" }),
    ]) {
      box.model.script = script;
      pi.notices.length = 0;
      const started = { at: Date.now() };
      await pi.type("/loop Work --max-time 2s");
      await pi.notice(/--max-time limit/);
      await pi.idle();
      assertWaited(started, { at: Date.now() }, 2);
    }
    assert.equal(box.requests.length, 6);
  });

  scenario(
    "--delay pauses between rounds, and a message ends the pause",
    { script: rounds() },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --delay 2");
      assertWaited(await box.request(2), await box.round(2), 2);
      await pi.type("/loop --delay 40d");
      await pi.shows(/↻ \d{7}s/);
      await pi.type("/loop status");
      await box.staysQuiet(1);
      const sent = box.requests.length;
      box.model.script = steps(say("Hello."));
      await pi.type("Hello?");
      assert.match((await box.request(sent + 2)).last, /^Loop round/);
    },
  );
});
