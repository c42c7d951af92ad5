import {
  assert,
  assertAlternates,
  bash,
  fail,
  HANG,
  held,
  isRunning,
  rounds,
  say,
  scenario,
  sideBySide,
  SMALL_HISTORY,
  sharedPi,
  steps,
  until,
  WATCHDOG,
} from "../../harness/scenario.js";

async function stopNow(box, pi, command = "/loop-off-now") {
  assert.match(await pi.command(command), /The loop is off/);
  assert.equal(pi.status, undefined);
  assert.equal(box.state().phase, "off");
  await pi.idle();
}

sideBySide("stopping", () => {
  scenario(
    "/loop-off-now ends a stream, a tool call, a backoff and a restart delay",
    {
      script: steps(
        HANG,
        bash("echo $$ > pid; sleep 600"),
        fail(429, "Slow down", { "retry-after": "60" }),
        HANG,
      ),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      const stream = await box.request(1);
      await stopNow(box, pi);
      await until(() => stream.closedAt);

      await pi.type("/loop");
      await pi.shows(/1 tool/);
      const pid = await until(() => box.peek("pid"));
      await stopNow(box, pi, "/loop STOP");
      assert.ok(!isRunning(pid));

      await pi.type("/loop");
      await pi.shows(/↻ (60|5\d)s/);
      await stopNow(box, pi);

      await pi.type("/loop");
      await box.request(4);
      await pi.esc();
      await stopNow(box, pi);
      await box.staysQuiet(WATCHDOG + 1);
      assert.deepEqual(
        box.requests.map(({ round }) => round),
        [1, 2, 3, 4],
      );
    },
  );

  for (const [who, overflow] of [
    ["the loop", fail(400, "Context size has been exceeded.")],
    ["Pi", fail(400, "prompt is too long: 285744 tokens > 200000 maximum")],
  ]) {
    const work = rounds();
    const script = (request) => (request.isSummary ? HANG : request.round === 4 ? overflow : work(request));
    scenario(
      `/loop-off-now ends a compaction that ${who} started`,
      { settings: SMALL_HISTORY, script },
      async (box) => {
        const pi = await sharedPi(box);
        await pi.type("/loop Work");
        const summary = await until(() => box.requests.find(({ isSummary }) => isSummary));
        await stopNow(box, pi);
        await until(() => summary.closedAt);
        await box.staysQuiet(WATCHDOG + 1);
      },
    );
  }

  scenario(
    "a stop in a tool call is not followed by a threshold compaction",
    {
      settings: SMALL_HISTORY,
      script: steps(bash("true"), say("One."), { ...bash("sleep 600"), usage: { prompt_tokens: 127_900 } }),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await pi.shows(/· 1 tool/, 2);
      await stopNow(box, pi);
      await box.staysQuiet(1);
      assert.equal(box.requests.length, 3);
    },
  );

  const [first, second, third] = [held(), held(), held()];
  scenario(
    "/loop-off lets the round finish, /loop cancels it, and Esc or an error completes it",
    { script: steps(first, second, say("Finished."), HANG, third, fail(500, "Down")) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await box.request(1);
      await pi.type("/loop-off");
      assert.equal(pi.status, "∞ loop finishing…");
      await pi.type("/loop");
      first.release(say("One."));
      assert.equal((await box.request(2)).instructions.length, 2);

      await pi.type("/loop-off");
      second.release(bash("true"));
      await until(() => pi.status === undefined);
      assert.equal(box.requests.length, 3);
      await pi.idle();

      await pi.type("/loop");
      assert.match((await box.request(4)).instruction, /^Loop round 3\. Goal:\nWork\n/);
      await pi.type("/loop-off");
      await pi.esc();
      assert.equal(pi.status, undefined);

      await pi.type("/loop");
      await box.request(5);
      await pi.type("/loop-off");
      third.release(fail(500, "Down"));
      await until(() => pi.status === undefined);
      await pi.idle();

      await pi.type("/loop");
      await pi.shows(/↻/);
      await stopNow(box, pi, "/loop-off");
      await box.staysQuiet(6);
    },
  );

  const answer = held();
  scenario(
    "after a stop, a question is answered once, with no loop rule and alternating turns",
    { script: steps(bash("true"), say("One."), HANG, answer) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await box.round(2);
      await stopNow(box, pi);
      await pi.type("What is 2 + 2?");
      const question = await box.request(4);
      assert.match(await pi.command("/loop-off-now"), /already off/);
      answer.release(say("Four."));
      await pi.idle();
      assert.equal((await pi.ask("get_last_assistant_text")).text, "Four.");
      assert.doesNotMatch(question.text, /Loop round|most valuable|\/loop/);
      assert.equal(question.messages[1].content[0].text, "Work on this goal:\nWork");
      assertAlternates(question);
      await box.staysQuiet(2);

      await pi.type("/loop");
      assert.equal((await box.request(5)).instructions.length, 1, "earlier activations stay retired");
    },
  );
});
