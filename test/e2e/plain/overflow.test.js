import {
  assert,
  assertWaited,
  bash,
  compactions,
  fail,
  HANG,
  prefixBreaks,
  print,
  rounds,
  say,
  scenario,
  sideBySide,
  SMALL_HISTORY,
  sharedPi,
  steps,
  SUMMARY,
  until,
} from "../../harness/scenario.js";

const TOO_LONG = fail(400, "prompt is too long: 285744 tokens > 200000 maximum");
const UNKNOWN_TO_PI = fail(500, "Context size has been exceeded.");
const NO_FIT = /even a fresh context does not fit/;
const history = (n) => [bash(`seq ${n}`), say("One."), bash(`seq ${n + 1}`), say("Two.")];
const summaries = (box) => box.requests.filter(({ isSummary }) => isSummary);
const kinds = (box) =>
  compactions(box).map(({ details }) => (details === "pi-loop-handover" ? "handover" : "summary"));

sideBySide("overflow", () => {
  for (const [who, overflow] of [
    ["Pi", TOO_LONG],
    ["the loop", UNKNOWN_TO_PI],
  ]) {
    scenario(
      `one that ${who} compacts breaks the prefix once; one that stays gets two handovers, and a stop`,
      {
        settings: SMALL_HISTORY,
        script: steps(...history(100), overflow, ...history(200), ...Array(9).fill(overflow)),
      },
      async (box) => {
        const pi = await sharedPi(box);
        await pi.type("/loop Work");
        assert.doesNotMatch(await pi.notice(NO_FIT), /\/compact/);
        const work = box.requests.filter(({ isSummary }) => !isSummary);
        assert.equal(work.length, 13);
        assert.deepEqual(kinds(box), ["summary", "summary", "handover", "handover"]);
        assert.equal(prefixBreaks(work.slice(0, 10)), 1);
        assert.ok(work[5].instructions.length <= 1 && work[5].text.includes("\nWork"));
        assert.match(work[7].instruction, /without redoing finished work/);
        assert.ok(summaries(box).every(({ text }) => !text.includes("most valuable")));
        assert.equal(box.state().phase, "off");
        await box.staysQuiet(2);
      },
    );
  }

  scenario(
    "a compaction that fails for a passing reason is retried; one that cannot work gives way to a handover",
    { settings: { compaction: { ...SMALL_HISTORY.compaction, enabled: false }, retry: { enabled: false } } },
    async (box) => {
      const work = steps(...history(100), TOO_LONG, ...history(200), TOO_LONG, ...history(300));
      const failures = [fail(503, "Unavailable"), { drop: true }];
      const summary = () =>
        kinds(box).length > 0 ? fail(400, "No summary today") : (failures.shift() ?? SUMMARY);
      box.model.script = (request) => (request.isSummary ? summary() : work(request));
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await box.round(7, 60);
      assertWaited(summaries(box)[0], summaries(box)[1], 5);
      assertWaited(summaries(box)[1], summaries(box)[2], 10);
      assert.deepEqual(kinds(box), ["summary", "handover"]);
    },
  );

  const silent = { text: "", finish: "length", usage: { prompt_tokens: 128_000, completion_tokens: 0 } };
  scenario(
    "a full context that shows only as an empty reply is one too",
    { script: (request) => (request.isSummary ? HANG : silent) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await pi.notice(NO_FIT);
      assert.deepEqual(
        box.requests.map(({ round }) => round),
        [1, 1, 1],
      );
    },
  );

  const odd = fail(422, "Nope");
  const nearlyFull = { text: "Two.", usage: { prompt_tokens: 100_000 } };
  scenario(
    "an unexplained rejection that comes again near the window is one",
    { settings: SMALL_HISTORY, script: steps(...history(100).with(3, nearlyFull), odd, odd) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await until(() => kinds(box).length > 0);
      assert.equal(
        box.requests.findIndex(({ isSummary }) => isSummary),
        6,
      );
    },
  );
});

sideBySide("small windows, with Pi's default settings", () => {
  scenario(
    "4096 tokens: exit 1, with what to change",
    { contextWindow: 4096, script: rounds() },
    async (box) => {
      const { code, stderr } = await print(box, "/loop Work");
      assert.equal(code, 1);
      assert.match(stderr, /is 4096 tokens[^]*larger window/);
      assert.doesNotMatch(stderr, /\/compact/);
      assert.ok(box.requests.length <= 3);
    },
  );
});
