import {
  assert,
  bash,
  DEAD,
  fail,
  forever,
  until,
  rounds,
  rows,
  scenario,
  sharedPi,
  sideBySide,
  SMALL_HISTORY,
  steps,
  SUMMARY,
} from "../../harness/scenario.js";

sideBySide("--step-timeout", () => {
  const slow = { text: Array(12).fill("word "), pace: 400 };
  scenario(
    "takes a round up again after a dead stream, and leaves a slow one alone",
    { script: steps(DEAD, bash("true"), slow) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --step-timeout 3 --max 1");
      await pi.notice(/--max limit/);
      const [dead, retry] = box.requests;
      assert.deepEqual([box.requests.length, retry.messages, rows(box).length], [3, dead.messages, 1]);
      assert.ok(dead.closedAt < retry.at);
      assert.match(JSON.stringify(box.entries()), /nothing new for 3s \(--step-timeout\)/);
    },
  );

  const blank = () => ({ text: forever(" \n"), pace: 100 });
  scenario(
    "gives up a stream of white space, and gives the retry twice the time",
    { script: blank },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --step-timeout 2");
      await until(() => /nothing new for 2s[^]*nothing new for 4s/.test(JSON.stringify(box.entries())));
    },
  );

  for (const [who, trouble] of [
    ["the loop", fail(400, "Context size has been exceeded.")],
    ["Pi", { ...bash("true"), usage: { prompt_tokens: 127_900 } }],
  ]) {
    const [work, troubles, summaries] = [rounds(), [trouble], [DEAD]];
    const script = (request) =>
      request.isSummary
        ? (summaries.shift() ?? SUMMARY)
        : (request.round === 4 && troubles.shift()) || work(request);
    scenario(`covers a summary that ${who} asked for`, { settings: SMALL_HISTORY, script }, async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --step-timeout 3 --max 5");
      await pi.notice(/summary timed out/);
      await pi.notice(/--max limit/);
      assert.equal(rows(box).at(-1).report, "Did 5.");
    });
  }
});
