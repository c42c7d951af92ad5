import cases from "../fixtures/provider-errors.json" with { type: "json" };
import {
  assert,
  assertWaited,
  bash,
  fail,
  HANG,
  prefixBreaks,
  rounds,
  say,
  scenario,
  sideBySide,
  SMALL_HISTORY,
  startPi,
  steps,
  until,
} from "../harness/scenario.js";

const TOO_LONG = fail(400, "prompt is too long: 285744 tokens > 200000 maximum");
const UNKNOWN_TO_PI = fail(500, "Context size has been exceeded.");
const summaries = (box) => box.requests.filter(({ isSummary }) => isSummary);
const compactions = (box) => box.entries().filter(({ type }) => type === "compaction");

sideBySide("provider errors", () => {
  scenario(
    "an outage backs off with the same request, and a good reply resets the series",
    {
      script: steps(
        fail(500, "Down"),
        { drop: true },
        bash("true"),
        { text: "Hal", stream: "cut" },
        say("Back."),
      ),
    },
    async (box) => {
      const pi = await startPi(box);
      await pi.type("/loop Work");
      await box.round(2, 60);
      const [first, second, third, cut, retry] = box.requests;
      assertWaited(first, second, 5);
      assertWaited(second, third, 10);
      assertWaited(cut, retry, 5);
      assert.deepEqual(third.messages, first.messages);
      assert.match(retry.instruction, /^Loop round 1\.[^]*ended in an error/);
      assert.equal(prefixBreaks(box.requests), 0);
      assert.ok(["∞ loop #1 ↻ 9s", "∞ loop #1 ↻ 3s"].every((text) => pi.statuses.includes(text)));
      assert.ok(!pi.statuses.some((text) => text.includes("⚠")));
      assert.ok(!pi.notices.some((text) => text.includes("Esc")));
    },
  );

  let date;
  const dated = () => {
    date = new Date(Date.now() + 8000).toUTCString();
    return fail(429, "Slow down", { "retry-after": date });
  };
  scenario(
    "Retry-After is kept, in seconds and as a date",
    { script: steps(fail(429, "Slow down", { "retry-after": "8" }), bash("true"), dated) },
    async (box) => {
      const pi = await startPi(box);
      await pi.type("/loop Work");
      const last = await box.request(4);
      assertWaited(box.requests[0], box.requests[1], 8);
      assertWaited({ at: Date.parse(date) }, last, 0);
    },
  );

  scenario(
    "a message typed during a backoff is answered at once, and then the round goes on",
    {
      settings: { retry: { enabled: false } },
      script: steps(fail(429, "Slow down", { "retry-after": "600" }), say("Yes.")),
    },
    async (box) => {
      const pi = await startPi(box);
      await pi.type("/loop Work");
      await pi.shows(/↻/);
      await pi.type("Are you there?");
      const next = await box.request(3, 10);
      assert.equal(box.requests[1].last, "Are you there?");
      assertWaited(box.requests[1], next, 0);
      assert.match(next.last, /^Loop round 1\./);
      assert.equal(prefixBreaks(box.requests), 0);
    },
  );

  scenario(
    "each known error is compacted or retried, as its kind asks",
    { settings: SMALL_HISTORY, script: steps() },
    async (box) => {
      const pi = await startPi(box);
      for (const { status, text, kind } of cases.cases) {
        const [sent, compacted] = [box.requests.length, summaries(box).length];
        const history = [bash("seq 100"), say("One."), bash("seq 100"), say("Two.")];
        box.model.script = steps(...history, fail(status, text));
        await pi.type("/loop Work");
        if (kind === "overflow") {
          const after = await until(() => box.requests.slice(sent + 5).find(({ isSummary }) => !isSummary));
          assert.ok(box.requests[sent + 5].isSummary, `never retried as is: ${text}`);
          assert.match(after.text, /Summary of the work/, text);
        } else {
          await pi.shows(/↻/);
          await pi.type("/loop");
          assert.equal((await box.request(sent + 6)).round, box.requests[sent + 4].round, text);
          assert.equal(summaries(box).length, compacted, text);
        }
        assert.match(await pi.command("/loop-off-now"), /you stopped it/, text);
        await pi.idle();
      }
    },
  );

  for (const [who, overflow] of [
    ["Pi", TOO_LONG],
    ["the loop", UNKNOWN_TO_PI],
  ]) {
    const history = () => [bash("seq 100"), say("One."), bash("seq 100"), say("Two.")];
    scenario(
      `an overflow that ${who} compacts breaks the prefix once, and one that returns stops the loop`,
      {
        settings: SMALL_HISTORY,
        script: steps(...history(), overflow, ...history(), ...Array(9).fill(overflow)),
      },
      async (box) => {
        const pi = await startPi(box);
        await pi.type("/loop Work");
        await pi.notice(/Run \/compact, then \/loop/);
        const work = box.requests.filter(({ isSummary }) => !isSummary);
        assert.equal(work.length, 11);
        assert.equal(compactions(box).length, 2);
        assert.equal(prefixBreaks(work), 2);
        assert.ok(work[5].instructions.length <= 1 && work[5].text.includes("\nWork"));
        assert.match(work[7].instruction, /without redoing finished work/);
        assert.ok(summaries(box).every(({ text }) => !text.includes("most valuable")));
        assert.equal(box.state().phase, "off");
        await box.staysQuiet(2);
      },
    );
  }

  const work = rounds();
  let summary = fail(429, "Too many requests");
  let full = true;
  scenario(
    "a rate limit on the compaction is waited out; any other failure stops the loop",
    {
      settings: { compaction: { ...SMALL_HISTORY.compaction, enabled: false }, retry: { enabled: false } },
      script: (request) => {
        if (request.isSummary) return summary;
        return (request.round === 3 && full) || request.round === 6 ? TOO_LONG : work(request);
      },
    },
    async (box) => {
      const pi = await startPi(box);
      await pi.type("/loop Work");
      await pi.shows(/↻/);
      [summary, full] = [say("Summary."), false];
      await until(() => compactions(box).length === 1 && (summary = fail(400, "No summary today")));
      assert.match(await pi.notice(/Run \/compact/), /No summary today|Nothing to compact/);
      assert.equal(box.state().iteration, 6);
    },
  );

  const silent = { text: "", finish: "length", usage: { prompt_tokens: 128_000, completion_tokens: 0 } };
  scenario(
    "a full context that shows only as an empty reply is an overflow too",
    { script: (request) => (request.isSummary ? HANG : silent) },
    async (box) => {
      const pi = await startPi(box);
      await pi.type("/loop Work");
      await pi.notice(/Run \/compact/);
      assert.ok(box.requests.length <= 2);
    },
  );
});
