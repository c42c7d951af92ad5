// A tool that does a model's work, as Pi's example of a subagent does.
import {
  assert,
  bash,
  runToEnd,
  say,
  scenario,
  sharedPi,
  sideBySide,
  steps,
  tool,
} from "../../harness/scenario.js";

const extensions = {
  "subagent.js": `export default (pi) => pi.registerTool({
    name: "subagent", label: "Subagent", description: "Works", parameters: { type: "object", properties: {} },
    async execute(_id, { turns, own }, signal, onUpdate) {
      const result = (turn) => ({ content: [{ type: "text", text: "Step " + turn }], details: { results: [{ usage: { cost: turn * 0.25 } }] } });
      for (let turn = 1; turn <= turns; turn++) {
        await new Promise((done) => setTimeout(done, 500));
        signal.throwIfAborted();
        onUpdate(result(turn));
      }
      const none = { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 };
      return { ...result(turns), usage: own && { ...none, totalTokens: 0, cost: { ...none, total: turns * 0.25 } } };
    },
  });`,
};
const working = (args) => ({ extensions, script: steps(tool("subagent", args), say("Done.")) });

sideBySide("a subagent", () => {
  scenario("is stopped at --max-cost", working({ turns: 18 }), async (box) => {
    const { reason, cost } = await runToEnd(box, await sharedPi(box), "/loop Work --max-cost 1");
    assert.deepEqual([reason, cost], ["cost", 1.1]);
  });

  for (const own of [false, true]) {
    scenario(
      `is not hung while it reports, and counts once${own ? " where Pi counts it too" : ""}`,
      working({ turns: 12, own }),
      async (box) => {
        const { cost } = await runToEnd(box, await sharedPi(box), "/loop Work --step-timeout 4 --max 1");
        assert.deepEqual([box.requests[1].last, cost], ["Step 12", 3.2]);
      },
    );
  }

  scenario(
    "is no shell command, which hangs although it prints",
    { script: steps(bash("while sleep 0.2; do date; done")) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --step-timeout 3");
      assert.match((await box.round(2)).instruction, /A tool call hung/);
      assert.ok(
        box.custom("pi-loop-state").find(({ row }) => row).row.seconds >= 3,
        "the round's time has the call",
      );
    },
  );
});
