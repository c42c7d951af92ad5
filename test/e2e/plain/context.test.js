import { readFileSync } from "node:fs";
import {
  assert,
  bash,
  count,
  prefixBreaks,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  SMALL_HISTORY,
  steps,
  tool,
} from "../../harness/scenario.js";
import { heavy } from "../../harness/wait.js";

const longGoal = (name, size) => `${name} $& ${"0123456789".repeat(size / 10)} end of ${name}`;

sideBySide("context", () => {
  for (const [length, goal] of [
    ["short", "Mend the $& parser"],
    ["long", longGoal("alpha", 2000)],
  ]) {
    const full = { ...bash("seq 200"), usage: { prompt_tokens: 127_900 } };
    scenario(
      `a ${length} goal outlives a compaction in the middle of a round`,
      {
        settings: SMALL_HISTORY,
        script: steps(bash("true"), say("One."), bash("seq 200"), full, bash("true"), say("Two.")),
      },
      async (box) => {
        const pi = await sharedPi(box);
        await pi.type(`/loop ${goal}`);
        await box.round(3);
        const work = box.requests.filter(({ isSummary }) => !isSummary);
        assert.match(work[4].text, /Summary of the work/);
        assert.equal(prefixBreaks(work), 1);
        for (const { text } of work)
          assert.ok(length === "long" ? count(text, goal) === 1 : text.includes(goal));
      },
    );
  }

  const [alpha, beta] = [longGoal("alpha", 50_000), longGoal("beta", 1000)];
  const act = (n) => tool("read", { path: "notes", limit: n });
  scenario(
    "a 50 KB goal is stored and sent once in 100 rounds, and changing it keeps the prefix",
    { files: { notes: "x" }, script: rounds({ last: 100, act }) },
    async (box) => {
      const pi = await sharedPi(box);
      await heavy(async () => {
        await pi.type(`/loop ${alpha}`);
        await box.round(101, 90);
      });
      assert.equal(count(readFileSync(box.sessionFiles()[0], "utf8"), alpha), 1);
      assert.equal(count(box.requests.at(-1).text, alpha), 1);
      assert.equal(prefixBreaks(box.requests), 0);

      box.model.script = rounds({ last: 102, act });
      await pi.type(`/loop ${beta}`);
      await pi.esc();
      const { text } = await box.round(103);
      assert.deepEqual([count(text, alpha), count(text, beta)], [1, 1]);
      assert.equal(prefixBreaks(box.requests.toSpliced(200, 1).slice(199)), 0);
    },
  );
});
