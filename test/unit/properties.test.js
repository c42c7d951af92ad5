import assert from "node:assert/strict";
import test from "node:test";
import fc from "fast-check";
import * as loop from "../../index.ts";
import { factsOf } from "../harness/facts.js";

fc.configureGlobal({ seed: Number(process.env.SEED ?? 1), numRuns: Number(process.env.RUNS ?? 300) });
const property = (name, ...args) => void test(name, () => fc.assert(fc.property(...args)));
const maybe = (arbitrary) => fc.option(arbitrary, { nil: undefined, freq: 2 });
const some = (model) => fc.record(model, { requiredKeys: [], noNullPrototype: true });
const text = fc.oneof(
  fc.string({ unit: "binary" }),
  fc.string({ unit: fc.constantFrom(..."\"'`\\ \n-—“”off") }),
);
const filled = text.filter((value) => value.trim());
const seconds = fc.integer({ min: 1, max: 1e9 }).map((ms) => ms / 1000);
const yes = fc.constant(true);

const options = some({
  check: filled,
  "check-timeout": seconds,
  "until-done": yes,
  review: filled,
  max: fc.integer({ min: 1, max: 12 }),
  "max-cost": fc.integer({ min: 1, max: 2000 }).map((cents) => cents / 100),
  "max-time": seconds,
  delay: seconds,
  file: filled,
  model: filled,
  "step-timeout": seconds,
  fresh: yes,
  unstick: yes,
  "rescue-model": filled,
  minimize: filled,
  noise: fc.constantFrom("2%", "0.5", "1e-3"),
  checkpoint: yes,
  "keep-best": yes,
  protect: filled,
});

const events = fc.array(
  fc.tuple(
    fc.record({
      trigger: fc.constantFrom("silence", "abort", "restore", "command"),
      now: fc.nat(1e8),
      cost: fc.nat(5),
      restarts: fc.nat(2000),
      cut: maybe(fc.constantFrom("hung", "degenerate", "repeating")),
      claim: maybe(fc.constantFrom("done", "blocked")),
      verdict: maybe(fc.constantFrom("PASS", "FAIL: x", "no verdict: x")),
      check: maybe(
        fc.record({ passed: fc.boolean(), status: text, output: text, score: maybe(fc.integer()) }),
      ),
      failure: maybe(
        fc.record({
          kind: fc.constantFrom("overflow", "limit", "poisoned", "transient"),
          count: fc.integer({ min: 1, max: 5000 }),
          repeats: fc.integer({ min: 1, max: 3 }),
          retryAfter: fc.nat(),
        }),
      ),
    }),
    some({
      finished: fc.boolean(),
      answered: fc.boolean(),
      cured: fc.boolean(),
      handovers: fc.nat(3),
      calls: fc.constant([]),
    }),
  ),
  { maxLength: 40, size: "max" },
);

function* decisions(given, sequence) {
  let state = loop.opened(loop.turnedOn(loop.INITIAL, "G", given, 0));
  for (const [more, round] of sequence) {
    const facts = factsOf(state, more, round);
    const decision = loop.decide(state, facts);
    const next = decision.plan.stop ? decision.state : loop.opened(decision.state);
    yield { before: state, facts, plan: decision.plan, next };
    if (decision.plan.stop) return;
    state = next;
  }
}

property(
  "only an uncured overflow stops a plain loop, which never hands over or changes model",
  events,
  (sequence) => {
    for (const { facts, plan, next } of decisions({}, sequence)) {
      const overflow = facts.failure?.kind === "overflow" && !facts.round.cured;
      assert.ok(!plan.stop || (plan.stop === "overflow" && overflow && facts.failure.repeats > 1));
      assert.ok(!plan.compact || overflow);
      assert.ok(!plan.handover && !next.notes.includes("rescue"));
    }
  },
);

property(
  "delays stay within their caps, and rounds go up by one at most",
  options,
  events,
  (given, sequence) => {
    for (const { before, facts, plan, next } of decisions(given, sequence)) {
      const cap = Math.max(240, Math.min(900, facts.failure?.retryAfter ?? 0), given.delay ?? 0);
      assert.ok(plan.wait >= 0 && plan.wait <= cap);
      assert.ok([0, 1].includes(next.iteration - before.iteration));
    }
  },
);

property(
  "no round starts past a limit, and a red check is never done",
  options,
  events,
  (given, sequence) => {
    for (const { facts, plan, next } of decisions(given, sequence)) {
      if (plan.stop === "done" && given.check) assert.ok(facts.check.passed);
      if (plan.stop) continue;
      assert.ok(next.iteration <= (given.max ?? Infinity));
      assert.ok(facts.cost < (given["max-cost"] ?? Infinity));
      assert.ok(facts.now < (given["max-time"] ?? Infinity) * 1000);
    }
  },
);

const words = [
  "--max",
  "--check",
  "—max",
  "--fresh",
  "--",
  "=",
  "3",
  "off",
  "stop",
  " ",
  " ",
  "\n",
  '"',
  "'",
  "`",
  "“",
  "”",
  "\\",
];
const commandLine = fc
  .array(fc.oneof(fc.constantFrom(...words), text), { size: "medium" })
  .map((parts) => parts.join(""));

property("any text parses or is refused, and the goal is a slice of it", commandLine, (typed) => {
  let command;
  try {
    command = loop.parseCommand(typed);
  } catch (error) {
    return assert.ok(error instanceof loop.Refusal, error);
  }
  assert.ok(typed.includes(command.goal ?? ""));
});

property("echoed options parse back to themselves, before or after a goal", options, (given) => {
  const echo = loop.echoOptions(given);
  for (const typed of [`${echo} The goal`, `The goal ${echo}`]) {
    assert.deepEqual(loop.parseCommand(typed), { goal: "The goal", options: given });
  }
});

const stateEntry = (data) => ({ type: "custom", customType: "pi-loop-state", data, timestamp: "2030-01-01" });

property("folding the written entries gives the state back", options, events, (given, sequence) => {
  const log = loop.emptyLog();
  for (const { next } of decisions(given, sequence)) {
    const change = loop.changes(log.state, next);
    if (change) loop.fold(log, stateEntry(JSON.parse(JSON.stringify(change))));
    assert.deepEqual(log.state, next);
  }
});

const damaged = fc.oneof(
  fc.jsonValue(),
  fc.dictionary(fc.constantFrom(...Object.keys(loop.INITIAL), "v"), fc.jsonValue(), { maxKeys: 2 }),
);

property(
  "arbitrary JSON never throws, in the fold or in what uses the state",
  fc.array(damaged),
  (entries) => {
    const log = loop.emptyLog();
    for (const data of entries) loop.fold(log, stateEntry(data));
    const state = { ...log.state, phase: "running" };
    assert.ok(loop.decide(state, factsOf(state)).plan.wait >= 0);
    assert.match(loop.instruction(state), /^Loop round \d/);
    assert.match(loop.statusLine(state, { count: 0 }, 0), /^∞ loop #\d/);
  },
);

const happenings = fc.array(
  fc.constantFrom(
    "round",
    "round",
    "tool",
    "empty",
    "error",
    "user",
    "short goal",
    "long goal",
    "compaction",
  ),
  { size: "medium" },
);

property(
  "the context of a longer history begins with that of a shorter one, and holds the goal",
  happenings,
  (history) => {
    let state = loop.turnedOn(loop.INITIAL, "The first goal", {}, 0);
    const goals = [{ at: 0, text: state.goal }];
    let messages = [];
    let previous = [];
    let roundGoal;
    let timestamp = 0;
    const add = (message) => messages.push({ ...message, timestamp: ++timestamp });
    const reply = (stopReason, content) => add({ role: "assistant", stopReason, content });
    const instruct = () => {
      state = loop.opened(state);
      roundGoal = state.goal;
      const details = { round: state.iteration, long: state.goal.length > 600 };
      add({ role: "custom", customType: "pi-loop-tick", content: loop.instruction(state), details });
    };
    const request = () => {
      const context = loop
        .shapeContext(messages, { state, goals })
        .map(({ role, content, summary }) => [role, content ?? summary]);
      assert.deepEqual(context.slice(0, previous.length), previous);
      assert.ok([roundGoal, state.goal].some((goal) => JSON.stringify(context).includes(goal)));
      previous = context;
    };

    instruct();
    for (const happening of history) {
      request();
      if (happening === "error") {
        reply("error", []);
        instruct();
      } else if (happening === "tool" || happening === "compaction") {
        reply("toolUse", [{ type: "toolCall" }]);
        add({ role: "toolResult", content: "result" });
      } else {
        reply("stop", happening === "empty" ? [] : [{ type: "text", text: "report" }]);
        if (happening.endsWith("goal")) {
          state = { ...state, goal: `Goal ${timestamp}.`.repeat(happening === "long goal" ? 100 : 1) };
          goals.push({ at: ++timestamp, text: state.goal });
        }
        state = { ...state, open: false };
        if (happening === "user") add({ role: "user", content: "a message" });
        else instruct();
      }
      if (happening === "compaction") {
        const kept = messages.slice(-2 - (timestamp % 5)).filter(({ summary }) => !summary);
        messages = [{ role: "compactionSummary", summary: "summary", timestamp: ++timestamp }, ...kept];
        previous = [];
      }
    }
    request();
  },
);
