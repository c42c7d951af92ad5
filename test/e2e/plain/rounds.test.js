import { readdirSync } from "node:fs";
import {
  assert,
  assertAlternates,
  assertWaited,
  bash,
  HANG,
  held,
  prefixBreaks,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  sleep,
  startPi,
  steps,
  SWALLOW,
  tool,
  until,
  WATCHDOG,
} from "../../harness/scenario.js";

const GOAL = `Don't escape <b>&amp;</b>, "quotes", $HOME, $(touch pwned), $& or \\n\n  second line`;

sideBySide("rounds", () => {
  scenario(
    "nothing the model says ends the loop, and each request extends the last",
    {
      script: steps(
        ...[
          say("All done. LOOP_DONE"),
          say("May I go on?"),
          say(""),
          { text: "Half a sen", finish: "length", usage: { completion_tokens: 99_999 } },
        ].flatMap((reply, i) => [bash(`echo ${i}`), reply]),
      ),
    },
    async (box) => {
      const pi = await sharedPi(box);
      let settled = 0;
      pi.onEvent = ({ type }) => (settled += type === "agent_settled");
      await pi.type(`/loop ${GOAL}`);
      const fifth = await box.round(5);
      assert.equal(settled, 0, "all in one run");
      assert.equal(box.requests.length, 9);
      assert.equal(prefixBreaks(box.requests), 0);
      assertAlternates(fifth);
      assert.equal(fifth.instructions.length, 5);
      for (const text of fifth.instructions) {
        assert.ok(text.includes(GOAL));
        assert.ok(
          Buffer.byteLength(text.replace(/\n\nA reply of the last round.*/, "")) <
            560 + Buffer.byteLength(GOAL),
        );
      }
      assert.deepEqual(readdirSync(box.project), []);
    },
  );

  scenario(
    "notes and the status line follow the last round; nested calls do not count",
    {
      extensions: {
        "nest.js": `export default (pi) => pi.registerTool({ name: "nest", label: "", description: "nest",
          parameters: { type: "object", properties: {} },
          execute: async (_id, _args, _signal, _update, ctx) => {
            await ctx.executeTool("bash", { command: "sleep 1" });
            return { content: [{ type: "text", text: "ok" }] };
          } });`,
      },
      script: steps(
        say("Hello."),
        bash("false"),
        say("It failed."),
        bash("true"),
        bash("false"),
        tool("nest", {}),
        say("Mixed."),
      ),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      assert.match((await box.round(2)).instruction, /no tool call/);
      assert.match((await box.round(3)).instruction, /Find the cause first/);
      assert.match((await box.round(4)).instruction, /must see\.\n\nUse your tools\.$/);
      await pi.shows(/^∞ loop$/, 4);
      for (const text of ["∞ loop", "∞ loop ⚠", "∞ loop · 1 tool (1 failed)", "∞ loop ✗"]) {
        assert.ok(pi.statuses.includes(text), text);
      }
      assert.match(
        pi.statuses.findLast((text) => text.includes("3 tools")),
        /^∞ loop · 3 tools \(1 failed\) \d+\.\ds$/,
      );
    },
  );

  scenario(
    "a model that only talks is braked from the third round, until it calls a tool",
    { script: steps(...Array(4).fill(say("Waiting for CI.")), bash("true"), say("Done.")) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await box.round(6);
      const [, second, third, fourth, fifth, report, sixth] = box.requests;
      assertWaited(second, third, 0, 2);
      assertWaited(third, fourth, 2);
      assertWaited(fourth, fifth, 4);
      assertWaited(report, sixth, 0);
      assert.ok(pi.statuses.includes("∞ loop ↻ 3s ⚠"));
    },
  );

  const busy = held();
  const second = held();
  scenario(
    "/loop takes over a busy Pi, changes the goal from the next round, and lets the user go first",
    { script: steps(busy, bash("true"), second, say("Answered.")) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("My own question");
      await box.request(1);
      assert.match(await pi.command("/loop"), /carry on the work of this conversation/);
      await box.staysQuiet(0.5);
      busy.release(say("My own answer"));
      await box.request(3);
      await pi.type("/loop\nA new goal");
      await pi.type("One more thing", "followUp");
      second.release(say("Round over."));
      const next = await box.round(2);
      assert.match(box.requests[1].instruction, /carry on the work/);
      assert.equal(box.requests[3].last, "One more thing");
      assert.match(next.instruction, /Goal:\nA new goal\n/);
      assert.equal(prefixBreaks(box.requests), 0);
    },
  );

  scenario(
    "Esc restarts the round after a second, and says how to stop",
    { script: steps(bash("sleep 60"), HANG) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await pi.shows(/1 tool/);
      for (const n of [2, 3]) {
        const pressed = { at: Date.now() };
        await pi.esc();
        const again = await box.request(n);
        assertWaited(pressed, again, 1);
        assert.equal(again.round, 1);
        assert.match(again.instruction, /Pick up where you stopped/);
      }
      await pi.notice(/\/loop-off-now does/);
      assert.equal(prefixBreaks(box.requests), 0);
      await box.staysQuiet(WATCHDOG + 1);
    },
  );

  scenario(
    "a message stranded in the queue by Esc is answered before any instruction",
    { script: steps(HANG, say("Answer.")) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await box.request(1);
      await pi.type("Use tabs");
      await pi.esc();
      assert.equal((await box.request(2)).last, "Use tabs");
      assert.match((await box.request(3)).last, /^Loop round 1\./);
    },
  );

  scenario(
    "the watchdog starts a round when nothing else will",
    { extensions: SWALLOW, script: steps(HANG) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await box.request(1);
      await pi.esc();
      await pi.type("swallowed");
      const typed = { at: Date.now() };
      assertWaited(typed, await box.request(2), WATCHDOG - 1);
      await box.staysQuiet(2);
    },
  );

  scenario(
    "a hung tool is aborted at the step timeout, unless the call names a longer one",
    { script: steps(bash("sleep 2; echo slow", { timeout: 30 }), bash("sleep 600")) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --step-timeout 1");
      const next = await box.round(2);
      assert.match(box.requests[1].last, /slow/);
      assertWaited(box.requests[1], next, 1);
      assert.match(next.instruction, /hung and was aborted/);
      assert.ok(!pi.notices.some((text) => text.includes("Esc")));
    },
  );

  const fetcher = `export default (pi) => pi.registerTool({ name: "fetch", label: "", description: "fetch",
    parameters: { type: "object", properties: { timeout: { type: "number", description: "in ms" } } },
    execute: (_id, _args, signal) => new Promise((_done, fail) => signal.addEventListener("abort", fail)) });`;
  scenario(
    "another tool's timeout, in whatever unit, does not extend the step timeout",
    { extensions: { "fetch.js": fetcher }, script: steps(tool("fetch", { timeout: 30_000 })) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --step-timeout 1");
      assertWaited(await box.request(1), await box.round(2), 1);
    },
  );

  const entry = (name) => `export default (pi) => pi.on("agent_before_settle", (event) =>
    ({ entries: [...event.entries, { type: "custom", customType: "${name}" }] }));`;
  scenario(
    "entries that other extensions add at the boundary survive, in either order",
    {
      extensions: { "after.js": entry("after") },
      files: { "before.js": entry("before") },
      script: rounds({ last: 2 }),
    },
    async (box) => {
      box.load = ["-e", "before.js", ...box.load];
      const pi = await startPi(box);
      await pi.type("/loop Work");
      await box.round(3);
      const count = (type) => box.entries().filter(({ customType }) => customType === type).length;
      assert.deepEqual([count("before"), count("after"), count("pi-loop-tick")], [2, 2, 3]);
    },
  );

  scenario(
    "a slow agent_settled handler in another extension does not hold up a stop",
    {
      extensions: {
        "slow.js": `export default (pi) => pi.on("agent_settled", () => new Promise((done) => setTimeout(done, 3000)));`,
      },
      script: rounds(),
    },
    async (box) => {
      const pi = await startPi(box);
      await pi.type("/loop Work --delay 1");
      await box.request(2);
      await sleep(1500);
      void pi.send("prompt", { message: "/loop-off-now" });
      await pi.notice(/you stopped it/, 15);
      await until(() => box.state().phase === "off");
      await box.staysQuiet(4);
      assert.equal(box.requests.length, 2);
    },
  );
});
