import assert from "node:assert/strict";
import test from "node:test";
import fc from "fast-check";
import { internals } from "../../index.ts";
import { call, error, reply } from "../harness/entries.js";
import { checked, simulate, works } from "../harness/simulation.js";

const NIGHT = { seconds: 8 * 3600 };
const order = (run) => run.steps.join(" ");
const greenAfter =
  (n) =>
  ({ round }) =>
    checked(round >= n);
const stopAfter = (step, wish) => (done, state) =>
  done === step ? { ...state, phase: "stopping", wish } : state;
const says = (text) => (moment) => [...works(moment).slice(0, -1), reply(text)];

/** Results by round, the first being the one before round 1. A number is a passing score. */
const results =
  (...list) =>
  ({ round }) =>
    typeof list[round] === "number" ? checked(true, list[round]) : list[round];
const scoring = (options, ...list) =>
  simulate({ check: "c", ...options }, { check: results(...list) }, { requests: list.length - 1 });
const fates = (run) => run.rows.map(({ fate }) => fate).join(" ");

test("the last round is checked before a limit or /loop-off ends the loop, and not reviewed", () => {
  const options = { check: "c", "until-done": true, review: "r" };
  for (const [more, after] of [[{ max: 1 }], [{ "max-cost": 0.2 }], [{}, stopAfter("send", "")]]) {
    const green = simulate({ ...options, ...more }, { check: greenAfter(1), after });
    assert.deepEqual([order(green), green.ending], ["check send survey check judge", "done"]);
    const red = simulate({ ...options, ...more }, { check: greenAfter(9), after });
    assert.equal(order(red), order(green));
    assert.notEqual(red.ending, "done");
  }
});

test("--max-time and /loop-off-now do not wait for a check", () => {
  const late = simulate({ check: "c", "max-time": 2 }, { check: greenAfter(1) });
  assert.deepEqual([order(late), late.ending], ["check send judge", "time"]);
  const now = simulate({ check: "c" }, { check: greenAfter(1), after: stopAfter("send", "now") });
  assert.deepEqual([order(now), now.ending], ["check send judge", "asked"]);
});

test("a limit takes back a round that it cut short, and /loop-off-now does not", () => {
  const world = { check: greenAfter(0), model: () => call("bash", { command: "edit" }) };
  const options = { check: "c", "keep-best": true };
  assert.match(order(simulate({ ...options, "max-time": 2 }, world)), /close survey commit takeBack judge$/);
  assert.match(
    order(simulate(options, { ...world, after: stopAfter("send", "now") })),
    /survey commit judge$/,
  );
});

test("the check runs again after a wait that was longer than it takes, and that is no round's score", () => {
  let score = 0;
  const check = () => checked(false, ++score);
  const slow = simulate({ check: "c", delay: 60 }, { check }, { requests: 2 });
  assert.match(order(slow), /^check send survey check judge wait check send/);
  assert.deepEqual(slow.log.totals.scores, [1, 2, 4]);
  assert.match(
    order(simulate({ check: "c", delay: 5 }, { check, checkMs: 9000 }, { requests: 2 })),
    /wait send/,
  );

  const meanwhile = ({ now }) => checked(now > 30_000);
  const done = simulate({ check: "c", delay: 60, "until-done": true }, { check: meanwhile });
  assert.deepEqual([done.ending, done.sent.length], ["done", 1]);
});

test("--watch calls the model only while the check is red", () => {
  const options = { check: "c", watch: true };
  const green = simulate(options, { check: greenAfter(0), checkMs: 0 }, NIGHT);
  assert.deepEqual([green.sent.length, green.steps.filter((step) => step === "check").length], [0, 480]);
  const broke = simulate(options, { check: ({ now, round }) => checked(now < 1e6 || round >= 2) }, NIGHT);
  assert.equal(broke.sent.length, 2);
  assert.equal(simulate({ ...options, "max-time": 100 }, { check: greenAfter(0) }).ending, "time");
});

test("idle rounds of each kind are braked from the third, up to 240 s", () => {
  const poll = ({ round }) => [...call("bash", { command: `status ${round % 2}` }), reply("Pending.")];
  const brake = [2, 4, 8, 16, 32, 64, 128, 240, 240];
  for (const [model, free] of [
    [() => [reply("Waiting.")], 3],
    [says("LOOP_BLOCKED: no key"), 3],
    [poll, 5],
  ]) {
    const run = simulate({}, { model }, { requests: free + brake.length });
    assert.deepEqual(run.waits, [...Array(free).fill(0), ...brake]);
    assert.match(run.sent.at(-1).text, /wait inside one shell command/);
  }
  assert.ok(simulate({}, { model: says("LOOP_BLOCKED: no key") }, NIGHT).sent.length <= 130);
});

test("something new, a better score or the user ends the brake, and real work is never slowed", () => {
  const limit = { requests: 7 };
  const expected = [0, 0, 0, 2, 0, 0, 0];
  const talk = () => [reply("Waiting.")];
  const model = (moment) => (moment.round === 4 ? works(moment) : talk());
  assert.deepEqual(simulate({}, { model }, limit).waits, expected);
  const check = ({ round }) => checked(false, round < 4 ? 1 : 2);
  assert.deepEqual(simulate({ check: "c" }, { model: talk, check, files: () => 0 }, limit).waits, expected);
  const after = (step, state, now) =>
    step === "judge" && state.iteration === 4 ? internals.woken(state, now) : state;
  assert.deepEqual(simulate({}, { model: talk, after }, limit).waits.map(Math.round), expected);

  const rerun = (moment) => [...call("bash", { command: "npm test" }), ...works(moment)];
  assert.ok(simulate({}, { model: rerun }, { requests: 20 }).waits.every((wait) => wait === 0));
});

test("a stated reset is waited for, with a try every 15 minutes", () => {
  const limited = (text) => ({ model: ({ now }) => [error(`429 ${text}`, now)] });
  assert.deepEqual(simulate({}, limited("Try again in 7m12s."), { requests: 3 }).waits, [0, 432, 432]);
  assert.deepEqual(simulate({}, limited("Try again soon."), { requests: 3 }).waits, [0, 5, 10]);
  assert.equal(simulate({}, limited("Resets in 12d 4h."), NIGHT).sent.length, 32);
});

test("an overflow is compacted, then handed over twice, and only then ends the loop", () => {
  const model = () => [error("400 prompt is too long")];
  const run = simulate({}, { model });
  assert.deepEqual([order(run), run.ending], ["send compact send handOver send handOver send", "overflow"]);
  assert.match(
    order(simulate({}, { model, compact: () => "Nothing to compact" })),
    /^send compact handOver send/,
  );
  assert.match(order(simulate({}, { model, facts: { cramped: true } })), /^send handOver send/);
});

test("a compaction that fails for a passing reason is retried with the backoff", () => {
  const complaints = ["Summarization failed: 503 Unavailable", "Connection error."];
  const model = (moment) => (moment.attempt === 1 ? [error("400 prompt is too long")] : works(moment));
  const run = simulate({}, { model, compact: () => complaints.shift() }, { requests: 2 });
  assert.match(order(run), /^send compact wait compact wait compact send/);
  assert.deepEqual(run.waits, [0, 15]);
});

test("an unexplained rejection that comes again is an overflow only near the window", () => {
  const model = () => [error("422 Unprocessable")];
  const steps = (nearlyFull) => order(simulate({}, { model, seen: { nearlyFull } }, { requests: 3 }));
  assert.match(steps(true), /^send wait send compact send/);
  assert.doesNotMatch(steps(false), /compact|handOver/);
});

test("a pass outranks a failure, and a regression is judged against the last score", () => {
  assert.deepEqual(scoring({}, checked(false, 99), 10, checked(false, 50)).state.best, {
    score: 10,
    round: 1,
  });
  assert.deepEqual(scoring({}, 90, checked(false), 40).state.notes, ["regression"]);
  assert.deepEqual(scoring({}, checked(false, 99), 10).state.notes, []);
});

test("--minimize shows the real value, and --noise hides small changes", () => {
  const run = scoring({ minimize: "ms" }, 90, 60, 70, 70);
  assert.match(
    run.sent[2].text,
    /Score: 70 \(ms, lower is better\)\. Best: 60, after round 1\.[^]*regression/,
  );
  for (const noise of ["2%", "2"]) {
    const noisy = scoring({ noise }, 100, 101, 99.5, 103);
    assert.deepEqual(
      noisy.rows.map(({ best }) => best),
      [undefined, undefined, true],
    );
    assert.ok(noisy.sent.every(({ notes }) => notes.length === 0));
  }
});

test("--keep-best keeps what ranks above the best, with one check a round", () => {
  const keep = { "keep-best": true };
  const run = scoring({ ...keep, minimize: "ms" }, 100, 60, 90, 60, checked(false, 1), checked(true), 50);
  assert.equal(fates(run), "kept back back back back kept");
  assert.equal(run.steps.filter((step) => step === "check").length, 7);
  assert.match(run.sent[2].text, /Round 2 changed a\.js \("Did 2\."\) and scored 90\..*taken back/);
  assert.ok(run.sent.every(({ text }) => !text.includes("regression")));
  assert.equal(
    fates(scoring(keep, ...[false, false, true, true, false].map((passed) => checked(passed)))),
    "kept kept kept back",
  );
});

test("--until-claimed needs the claim, the check and the reviewer", () => {
  const options = { check: "c", "until-claimed": true, max: 3 };
  const claims = says("LOOP_DONE");
  const ending = (more, world) => {
    const run = simulate({ ...options, ...more }, { check: greenAfter(0), ...world });
    return `${run.ending} ${run.state.iteration}`;
  };
  assert.equal(ending({}, {}), "rounds 3");
  assert.equal(ending({}, { model: says("LOOP_DONE: pending") }), "rounds 3");
  assert.equal(ending({}, { model: claims, check: greenAfter(2) }), "done 2");
  const review = ({ round }) => (round < 3 ? "FAIL: no" : "PASS");
  assert.equal(ending({ review: "r" }, { model: claims, review }), "done 3");
});

test("whatever happens, no round starts past a limit and the files kept are the best", () => {
  const happening = fc.record({
    model: fc.constantFrom(
      works,
      works,
      () => [reply("LOOP_DONE")],
      () => [error("500 Down")],
    ),
    result: fc.tuple(fc.boolean(), fc.nat(9)).map((pair) => checked(...pair)),
  });
  const rank = ({ passed, score }) => (passed ? 100 : 0) + score;
  const holds = (list, max, cents) => {
    const options = { check: "c", "keep-best": true, max, "max-cost": cents / 100 };
    const model = (moment) => list[moment.attempt]?.model(moment) ?? works(moment);
    const check = ({ round }) => list[round]?.result ?? checked(false, 0);
    const run = simulate(options, { model, check, checkMs: 1e6 });
    assert.ok(run.state.iteration <= max);
    assert.ok(run.rows.slice(0, -1).reduce((sum, { cost }) => sum + cost, 0) < cents / 100);
    const kept = run.rows.findLast(({ fate }) => fate === "kept") ?? check({ round: 0 });
    assert.equal(rank(kept), Math.max(...[check({ round: 0 }), ...run.rows].map(rank)));
  };
  const inputs = [
    fc.array(happening, { size: "medium" }),
    fc.integer({ min: 1, max: 12 }),
    fc.integer({ min: 1, max: 300 }),
  ];
  fc.assert(fc.property(...inputs, holds), { seed: Number(process.env.SEED ?? 1), numRuns: 100 });
});
