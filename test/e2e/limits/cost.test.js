import {
  assert,
  bash,
  print,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  until,
} from "../../harness/scenario.js";

/** Works in rounds, and answers a message with call after call. */
function endlessAnswer() {
  let calls = 0;
  return (request) =>
    request.text.includes("Dig deeper") ? bash(`sleep 0.1; echo ${++calls}`) : rounds()(request);
}

sideBySide("the answer to a message between rounds", () => {
  for (const [limit, stop, ending] of [
    ["--max-cost 0.5", "", /--max-cost limit/],
    ["--max-time 15s", "", /--max-time limit/],
    ["", "/loop-off", /you stopped it/],
    ["", "/loop-off-now", /you stopped it/],
  ]) {
    scenario(`ends with ${limit || stop}`, { script: endlessAnswer() }, async (box) => {
      const pi = await sharedPi(box);
      await pi.type(`/loop Work --delay 1h ${limit}`);
      await pi.shows(/↻/);
      await pi.type("/loop-tell Dig deeper");
      await box.request(4);
      if (stop) await pi.type(stop);
      await pi.notice(ending);
      await pi.idle();
      await box.staysQuiet(1.5);
      if (limit.includes("cost")) assert.equal(box.requests.length, 5);
    });
  }
});

sideBySide("the cost", () => {
  const usage = { prompt_tokens: 0, completion_tokens: 0 };
  scenario(
    "is estimated where the server reports no usage, and says so",
    { script: () => ({ ...say("word ".repeat(8)), usage }) },
    async (box) => {
      const { stderr } = await print(box, "/loop Work --max-cost 0.2");
      assert.match(stderr, /worker reports no usage[^]*--max-cost limit[^]*\$0\.20\/\$0\.2 \(estimated\)/);
      assert.equal(box.requests.length, 2);
    },
  );

  scenario(
    "of the input is estimated too, at about four characters a token",
    {
      script: () => ({ ...say("Done."), usage }),
      modelFields: { cost: { input: 1_000_000, output: 0, cacheRead: 0, cacheWrite: 0 } },
    },
    async (box) => {
      await print(box, `/loop --max 1 ${"A long goal. ".repeat(7000)}`);
      const [{ cost }] = box.custom("pi-loop-result");
      const tokens = box.requests[0].size / 4;
      assert.ok(Math.abs(cost - tokens) < 0.1 * tokens, `$${cost} for ${tokens} tokens at $1 each`);
    },
  );

  scenario(
    "of a model without a price is warned of once a reply has come without one",
    { script: rounds() },
    async (box) => {
      const pi = await sharedPi(box);
      assert.doesNotMatch(await pi.command("/loop Work --delay 1h --max-cost 5"), /no price|no limit/);
      await pi.shows(/↻/);
      await pi.ask("set_model", { provider: "scripted", modelId: "free" });
      await pi.type("/loop");
      await until(() => pi.notices.some((text) => /free has no price/.test(text)));
    },
  );

  scenario(
    "has no limit unless an option gives one, and the start says so",
    { script: rounds({ last: 0 }) },
    async (box) => {
      const pi = await sharedPi(box);
      assert.match(
        await pi.command("/loop Get it green, or stop after 3 turns"),
        /no limit.*--max N.*--max-cost/,
      );
    },
  );
});
