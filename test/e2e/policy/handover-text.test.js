import {
  assert,
  bash,
  compactions,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  steps,
  until,
} from "../../harness/scenario.js";

/** Works in rounds, and answers the user with this. */
const answering =
  (text, work = rounds()) =>
  (request) =>
    request.afterTool || request.last === request.instruction ? work(request) : say(text);

sideBySide("a handover", () => {
  scenario(
    "keeps the plan above, and says which messages are old",
    { script: answering("Plan: first the lexer.") },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("No load tests yet");
      await box.request(1);
      await pi.idle();
      await pi.type("/loop Implement the plan above --fresh --delay 1h");
      await pi.shows(/↻/, 1);
      box.model.script = answering("Dropped.");
      await pi.type("Drop the tables");
      await pi.shows(/↻/, 2);
      await pi.type("/loop --delay off --max 13");
      const { text } = await box.round(13);
      assert.match(text, /before this goal was given\nPlan: first the lexer\./);
      assert.match(
        text,
        /- No load tests yet \(older than this goal.*\n- Drop the tables \(round 1; answered\)/,
      );

      await pi.notice(/--max limit/);
      box.model.script = answering("Plan: now the parser.");
      await pi.type("Make a new plan");
      await until(() => box.requests.at(-1).last === "Make a new plan");
      await pi.type("/loop Implement the plan above --fresh --max 2");
      assert.match(
        (await box.round(15)).text,
        /was given\nPlan: now the parser\.[^]*Drop the tables \(older/,
      );
    },
  );

  const tuned = {
    compaction: { modelOverrides: { "scripted/worker": { keepRecentTokens: 20, reserveTokens: 1000 } } },
  };
  const full = steps(
    bash("seq 100"),
    say("One."),
    { ...bash("seq 100"), usage: { prompt_tokens: 23_900 } },
    say("Two."),
  );
  scenario(
    "does not take the place of a summary in a window that the user has tuned",
    { contextWindow: 24_576, settings: tuned, script: full },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await box.round(3);
      assert.deepEqual(
        compactions(box).map(({ details }) => details === "pi-loop-handover"),
        [false],
      );
    },
  );
});
