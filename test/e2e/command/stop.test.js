import {
  assert,
  HANG,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  steps,
  until,
} from "../../harness/scenario.js";

sideBySide("a stop", () => {
  const extensions = {
    "slow.js": `export default (pi) => {
      pi.on("model_select", () => new Promise((done) => setTimeout(done, 1500)));
      pi.registerCommand("damage", { handler: async () => pi.appendEntry("pi-loop-state", { phase: 7 }) });
    }`,
  };
  scenario(
    "drops a start that it overtakes, and works on a damaged record",
    { extensions, script: steps() },
    async (box) => {
      const pi = await sharedPi(box);
      const start = pi.type("/loop Work --model strong");
      await until(async () => (await pi.modelId()) === "strong");
      await Promise.all([pi.type("/loop-off"), start]);
      await pi.notice(/command was still waiting when you stopped/);
      await box.staysQuiet(1);
      assert.equal(box.requests.length, 0);

      await pi.type("/loop Work");
      await box.request(1);
      await pi.type("/damage");
      await pi.type("/loop status");
      assert.match(await pi.command("/loop-off-now"), /you stopped it/);
    },
  );

  scenario("quotes the messages that the model has not had", { script: rounds() }, async (box) => {
    const pi = await sharedPi(box);
    await pi.type("/loop Work --delay 1h");
    await pi.shows(/↻/);
    box.model.script = () => HANG;
    await pi.type("/loop-tell First");
    await until(() => box.requests.at(-1).last === "First");
    for (const text of ["Second", "Third"]) await pi.type(`/loop-tell ${text}`);
    const quoted = (await pi.command("/loop-off")).match(/(?<=Not delivered to the model: ).*/g);
    assert.deepEqual(quoted, ["Second", "Third"]);
  });

  scenario("is named after a message that asks for one, and a slip starts nothing", {}, async (box) => {
    const work = rounds();
    box.model.script = (request) =>
      request.afterTool || request.last === request.instruction ? work(request) : say("OK.");
    const pi = await sharedPi(box);
    assert.match(await pi.command("/loop staus"), /Did you mean \/loop status\?/);
    assert.equal(pi.status, undefined);
    await pi.type("/loop Work --delay 1h");
    const hints = () => pi.notices.filter((text) => /^A message does not stop.*\/loop-off/.test(text)).length;
    for (const [round, text, expected] of [
      [1, "Stop using tabs", 0],
      [2, "Please wrap up and stop.", 1],
    ]) {
      await pi.shows(/↻/, round);
      await pi.type(text);
      await box.round(round + 1);
      assert.equal(hints(), expected);
    }
  });
});
