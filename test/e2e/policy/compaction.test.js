// A long night: compacting when it pays, forgetting nothing, and not paying for the same thing twice.
import {
  assert,
  bash,
  compactions,
  count,
  extendsRequest,
  fail,
  HANG,
  pair,
  prefixBreaks,
  rounds,
  rows,
  runToEnd,
  say,
  scenario,
  sharedPi,
  sideBySide,
  SMALL_HISTORY,
  startPi,
  steps,
  SUMMARY,
  tool,
  until,
} from "../../harness/scenario.js";

const FLOOR = 30_000;

/** The reported context stays at the floor for 20 requests, and then grows by 30,000 tokens with each. */
function growing(script, summary = () => SUMMARY) {
  let requests = 0;
  return (request) => {
    if (request.isSummary) {
      const reply = summary(request);
      if (reply === SUMMARY) requests = 0;
      return reply;
    }
    return { ...script(request), usage: { prompt_tokens: FLOOR + Math.max(0, ++requests - 20) * 30_000 } };
  };
}
const night = (script, more) => ({ contextWindow: 1_000_000, settings: SMALL_HISTORY, script, ...more });
/** How many requests for work came before the first summary. */
const summarisedAfter = (box) => box.requests.findIndex(({ isSummary }) => isSummary);
let calls = 0;
const endlessRound = () => bash(`echo ${++calls}`);

sideBySide("an early compaction", () => {
  scenario(
    "comes between rounds, says what it cost, and keeps what the loop knows",
    night(growing(rounds({ last: 14, report: (n) => `Did ${n}.\nLOOP_NOTE: Mind the cache.` }))),
    async (box) => {
      const { script } = box.model;
      box.model.script = (request) =>
        request.last === "Leave that folder alone" ? say("I will.") : script(request);
      const pi = await startPi(box);
      await pi.type("Leave that folder alone");
      await pi.idle();
      await pi.type("/loop Work");
      const last = await box.round(15);
      assert.equal(summarisedAfter(box), 1 + 24);
      await pi.notice(/^Compacted a context of 150,010 tokens for \$0\.\d0, /);
      const after = box.requests.slice(box.requests.findLastIndex(({ isSummary }) => isSummary) + 1);
      assert.match(
        after[0].text,
        /Summary of the work[^]*Round 12 \(1 tool call[^]*- Leave that folder alone[^]*Mind the cache/,
      );
      assert.equal(prefixBreaks(after), 0);
      await pi.kill();
      const before = box.requests.length;
      await startPi(box, "--continue");
      assert.ok(
        extendsRequest(await box.request(before + 1), { ...last, messages: last.messages.slice(0, -1) }),
      );
    },
  );

  scenario(
    "breaks off a round that never falls silent, and takes it up again",
    night(growing(endlessRound)),
    async (box) => {
      await (await sharedPi(box)).type("/loop Work");
      const next = await until(() => box.requests.slice(26).find(({ isSummary }) => !isSummary));
      assert.deepEqual([summarisedAfter(box), next.round, rows(box)], [25, 1, []]);
      assert.match(next.instruction, /context was compacted\. Pick up/);
    },
  );

  const tiers = [{ inputTokensAbove: 100_000, input: 1, output: 1, cacheRead: 1, cacheWrite: 1 }];
  scenario(
    "comes before a price tier",
    night(growing(endlessRound), {
      modelFields: { cost: { input: 0, output: 1, cacheRead: 0, cacheWrite: 0, tiers } },
    }),
    async (box) => {
      await (await sharedPi(box)).type("/loop Work");
      await until(() => compactions(box).length > 0);
      assert.equal(summarisedAfter(box), 22);
    },
  );

  scenario(
    "is left out if each round is fresh, however long one lasts",
    night(growing(endlessRound)),
    async (box) => {
      await (await sharedPi(box)).type("/loop Work --fresh");
      await box.request(30);
      assert.equal(summarisedAfter(box), -1);
    },
  );

  for (const [when, options, compaction] of [
    ["compaction is off", "--max 14", { enabled: false }],
    [
      "the model has a reserve of its own",
      "--max 14",
      { modelOverrides: { "scripted/worker": { reserveTokens: 500 } } },
    ],
    ["the model has no price", "--max 14 --model free"],
    ["the last round is next", "--max 13"],
  ]) {
    const settings = { compaction: { ...SMALL_HISTORY.compaction, ...compaction } };
    const script = growing((request) => (request.round > 12 ? say("No more.") : rounds()(request)));
    scenario(`is left out if ${when}`, night(script, { settings }), async (box) => {
      await runToEnd(box, await sharedPi(box), `/loop Work ${options}`);
      assert.equal(summarisedAfter(box), -1);
    });
  }

  scenario(
    "that fails loses nothing, and is tried again later",
    night(growing(rounds({ last: 13 }), () => fail(400, "No summary"))),
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await box.round(14);
      const order = box.requests
        .slice(23)
        .map(({ isSummary }) => (isSummary ? "S" : "w"))
        .join("");
      assert.match(order, /^wS+wwS+w$/);
      assert.equal(prefixBreaks(box.requests), 0);
      await pi.notice(/stays, and is compacted later: .*No summary/);
    },
  );

  scenario("is aborted by a stop", night(growing(rounds(), () => HANG)), async (box) => {
    const pi = await sharedPi(box);
    await pi.type("/loop Work");
    await pi.shows(/compacting/);
    await until(() => box.requests.at(-1).isSummary);
    await runToEnd(box, pi, "/loop-off");
    await until(() => box.requests.every(({ closedAt }) => closedAt));
    assert.deepEqual(compactions(box), []);
  });

  scenario("delivers a message that arrives meanwhile once", night(), async (box) => {
    const [pi, script] = [await sharedPi(box), growing(rounds({ last: 13 }))];
    let told;
    box.model.script = async (request) => {
      if (request.isSummary)
        await (told ??= pi
          .type("/loop-tell Use tabs")
          .then(() => new Promise((done) => setTimeout(done, 1000))));
      return request.last === "Use tabs" ? say("I will.") : script(request);
    };
    await pi.type("/loop Work");
    assert.equal(count((await box.round(14)).text, "Use tabs"), 1);
    assert.equal(compactions(box).length, 1);
  });
});

sideBySide("Pi's own compaction", () => {
  const full = (reply) => ({ ...reply, usage: { prompt_tokens: 100_000 } });
  const settings = { compaction: { keepRecentTokens: 20, reserveTokens: 30_000 } };
  scenario(
    "keeps a challenge that the round is answering",
    {
      settings,
      files: { "TODO.md": "- [ ] Waves" },
      script: steps(bash("touch a"), say("LOOP_DONE"), bash("seq 300"), full(bash("seq 200"))),
    },
    async (box) => {
      await (await sharedPi(box)).type("/loop Do TODO.md --until-claimed");
      const next = await until(() => box.requests.slice(4).find(({ isSummary }) => !isSummary));
      assert.deepEqual(
        [next.instruction, /What round 2 was asked\n[^]*\[ \] Waves/.test(next.text)],
        [undefined, true],
      );
    },
  );

  const big = Object.fromEntries(
    ["a", "b", "c", "d", "e", "f"].map((name) => [name, `${name} `.repeat(20).concat("\n").repeat(1000)]),
  );
  scenario(
    "ends a round that reads the same again, which counts as idle",
    { files: big, contextWindow: 64_000 },
    async (box) => {
      let reads = 0;
      box.model.script = ({ isSummary }) =>
        isSummary ? SUMMARY : tool("read", { path: "abcdef"[reads++ % 6] });
      await (await sharedPi(box)).type("/loop Work");
      assert.match((await box.round(2)).instruction, /overflowed again and again/);
      assert.ok(compactions(box).length <= 5 && box.custom("pi-loop-state").some(({ idle }) => idle === 1));
    },
  );

  scenario(
    "gives way to a handover where it would free little",
    {
      files: { ...big, "AGENTS.md": "Be kind. ".repeat(10_700) },
      contextWindow: 64_000,
      script: rounds({ last: 5, act: (n) => tool("read", { path: "abcdef"[n] }) }),
    },
    async (box) => {
      await (await sharedPi(box)).type("/loop Work");
      await box.round(6);
      assert.deepEqual([summarisedAfter(box), compactions(box)[0].details], [-1, "pi-loop-handover"]);
    },
  );

  const cutOff = { text: "Half a", finish: "length" };
  scenario(
    "counts a summary that fails against the limit, and does not buy it again",
    {
      settings,
      modelFields: { maxTokens: 50 },
      script: (request) => (request.isSummary ? cutOff : full(endlessRound())),
    },
    async (box) => {
      const { cost, text } = await runToEnd(box, await sharedPi(box), "/loop Work --max-cost 1");
      const summaries = box.requests.filter(({ isSummary }) => isSummary).length;
      assert.deepEqual([summaries, box.requests.length, cost, /estimated/.test(text)], [1, 6, 1, true]);
    },
  );

  scenario(
    "is estimated by the size of its own request where the server reports no usage",
    {
      settings,
      script: (request) =>
        request.isSummary
          ? { ...SUMMARY, usage: { prompt_tokens: 0, completion_tokens: 0 } }
          : full(bash("seq 2000")),
    },
    async (box) => {
      await (await sharedPi(box)).type("/loop Work");
      const { usage } = await until(() => box.entries().find(({ kind }) => kind === "pi-loop-estimate"));
      assert.ok(usage.input < box.requests.find(({ isSummary }) => isSummary).size);
    },
  );
});

sideBySide("what the loop knows", () => {
  const worker = steps(bash("touch a"), say("Working."), say("I will."), say("LOOP_DONE"));
  scenario("reaches the reviewer too", { script: pair(worker, () => say("PASS")) }, async (box) => {
    const pi = await sharedPi(box);
    await pi.type("/loop Add CSV and XML --until-done --review judge --delay 1h");
    await pi.shows(/↻/, 1);
    await runToEnd(box, pi, "/loop-tell Drop XML");
    assert.match(box.requests.at(-1).text, /What the user said[^]*- Drop XML/);
  });

  scenario(
    "includes a failure only once while no file changes",
    { script: rounds({ last: 3, act: (n) => bash(n === 3 ? "touch a" : `echo ${n}`) }) },
    async (box) => {
      await (await sharedPi(box)).type('/loop Work --check "echo it is $((6 * 7)); false"');
      const quotes = (await box.round(4)).instructions.map(
        (text) => /> it is 42|same as in round 1/.exec(text)[0],
      );
      assert.deepEqual(quotes, ["> it is 42", "same as in round 1", "same as in round 1", "> it is 42"]);
    },
  );
});
