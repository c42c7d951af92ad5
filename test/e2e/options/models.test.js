import { assert, bash, rounds, scenario, sharedPi, sideBySide } from "../../harness/scenario.js";

sideBySide("thinking levels", () => {
  const stuck = rounds({ last: 5, act: () => bash("false") });
  scenario(
    "a change of model keeps the thinking level, or sets the one named",
    { reasoning: true, script: stuck },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.ask("set_thinking_level", { level: "low" });
      await pi.type("/loop Work --model judge --rescue-model strong:high");
      const used = async (n) => {
        const { model, body } = await box.round(n);
        return `${model}:${body.reasoning_effort}`;
      };
      assert.deepEqual(
        [await used(1), await used(5), await used(6)],
        ["judge:low", "strong:high", "judge:low"],
      );
      await pi.type("/loop-off-now");
      await pi.type("/loop Work --model worker:minimal");
      assert.equal(await used(7), "worker:minimal");
    },
  );
});
