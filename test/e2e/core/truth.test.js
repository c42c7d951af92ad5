// Every sentence that the model reads is true of this loop now, and nothing that it needs is missing.
import {
  assert,
  bash,
  compactions,
  LISTENER,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  startPi,
  steps,
  until,
} from "../../harness/scenario.js";

/** Works in rounds, and answers the user with this. */
const answering =
  (text, work = rounds()) =>
  (request) =>
    request.afterTool || request.last === request.instruction ? work(request) : say(text);

sideBySide("the instruction", () => {
  scenario(
    "names the limit, and the last round knows that it is the last",
    { script: rounds() },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --max 2");
      const [first, last] = [(await box.round(1)).instruction, (await box.round(2)).instruction];
      assert.match(first, /Only a limit or the user ends/);
      assert.doesNotMatch(first, /stop commands|last round/);
      assert.match(last, /This is the last round.*leave things working/);
      assert.doesNotMatch(last, /Never wrap up|Find the next/);
    },
  );

  const blocked = rounds({ report: () => "**LOOP_BLOCKED**: publishing needs NPM_OTP" });
  scenario(
    "forbids getting round a block, and the call says what is needed",
    { extensions: LISTENER, script: blocked },
    async (box) => {
      const pi = await startPi(box);
      await pi.type("/loop Publish");
      assert.match(
        (await box.round(2)).instruction,
        /Never get round a missing credential, permission or approval.*other work/,
      );
      await pi.notice(/^attention idle: The model is blocked: "publishing needs NPM_OTP"/);
    },
  );

  const noisy = rounds({
    act: () =>
      bash('echo "Start at $(date +%T.%N), seed $RANDOM"; echo "All files | $RANDOM.5%"; echo 12 passed'),
  });
  scenario("calls rounds idle whose results differ only in figures", { script: noisy }, async (box) => {
    const pi = await sharedPi(box);
    await pi.type("/loop Work");
    assert.match((await box.round(5)).instruction, /did nothing new/);
  });
});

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
      await pi.shows(/#1 ↻/);
      box.model.script = answering("Dropped.");
      await pi.type("Drop the tables");
      await pi.shows(/#2 ↻/);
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
