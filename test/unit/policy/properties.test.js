import { parseCommand } from "../../../features/command/parse.ts";
import { FEATURES } from "../../../features/index.ts";
import { echoOptions } from "../../../features/options/table.ts";
import { judgedRound, openedRound } from "../../../features/policy/judge.ts";
import { INITIAL } from "../../../features/policy/stored.ts";
import { turnedOn } from "../../../features/policy/turn-on.ts";
import { patched } from "../../../features/rounds/state.ts";
import { afterCheck } from "../../../features/verify/ranking.ts";
import { statusLine, fold, recordOf, Refusal, shapeContext, woken } from "../../../index.ts";
import assert from "node:assert/strict";
import test from "node:test";
import fc from "fast-check";
import {
  after,
  checked,
  emptyLog,
  facts,
  failure,
  instruction,
  measured,
  next,
  outcome,
  over,
  prepared,
  started,
  stepOf,
} from "../../harness/states.js";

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

const failures = fc.record({
  kind: fc.constantFrom("overflow", "limit", "poisoned", "transient"),
  count: fc.integer({ min: 1, max: 5000 }),
  repeats: fc.integer({ min: 1, max: 3 }),
  retryAfter: fc.nat(),
  cured: fc.boolean(),
  compactions: fc.nat(1),
  handovers: fc.nat(2),
});
const outcomes = some({
  tools: fc.nat(2),
  repeated: fc.boolean(),
  claim: fc.constantFrom("done", "blocked", "unclear"),
  cut: fc.constantFrom("hung", "degenerate", "repeating"),
});
const results = fc.tuple(fc.boolean(), maybe(fc.nat(9))).map((pair) => checked(...pair));

/** Rounds that have been judged, and then perhaps one that has failed. */
const histories = fc.record({
  rounds: fc.array(fc.tuple(outcomes, results), { maxLength: 15, size: "max" }),
  failed: maybe(failures),
  now: fc.nat(1e8),
  cost: fc.nat(5),
});

function* statesOf(given, { rounds, failed, now }) {
  let state = woken(started(given), 0);
  for (const [more, result] of rounds) {
    state = { ...openedRound(state), outcome: outcome(more) };
    if (given.check) state = patched(state, afterCheck(state, result, now, 0));
    yield (state = judgedRound(state, now + 2));
  }
  if (failed)
    yield {
      ...openedRound(state),
      outcome: outcome({ end: "broke", tools: 0 }),
      failure: failure(failed),
      restAt: now + 2,
    };
}

function* decisions(given, history) {
  const { now, cost } = history;
  for (const state of statesOf(given, history)) {
    const ready = {
      ...prepared(state),
      loan: state.hints.includes("rescue") ? {} : null,
      lentIn: facts().epoch,
    };
    yield { state, now: now + 2, step: next(ready, facts({ now: now + 2, cost })) };
  }
}

property("only an overflow that two handovers have not cured stops a plain loop", histories, (history) => {
  for (const state of statesOf({}, history)) {
    const step = next(prepared(state), facts({ now: 1e12, cost: 1e6 }));
    const { kind, cured, handovers } = state.failure ?? {};
    const overflow = kind === "overflow" && !cured;
    assert.equal(step.do === "stop", overflow && handovers === 2);
    assert.equal(step.do === "send", !overflow);
  }
});

property("waits stay within their caps", options, histories, (given, history) => {
  for (const { state, step, now } of decisions(given, history)) {
    const cap = Math.max(240, Math.min(900, state.failure?.retryAfter ?? 0), given.delay ?? 0);
    assert.ok(step.do !== "wait" || (step.until > now && step.until <= now + cap * 1000));
  }
});

/** Limits and usage come from the same small ranges, so that each is often below, at and above the other. */
const limits = some({
  max: fc.integer({ min: 1, max: 8 }),
  "max-cost": fc.integer({ min: 1, max: 8 }),
  "max-time": fc.integer({ min: 1, max: 8 }),
});

property(
  "a round starts exactly while no limit is reached",
  limits,
  fc.nat(6),
  fc.nat(6),
  fc.nat(6),
  (given, rounds, cost, elapsed) => {
    const state = after(started(given), Array.from({ length: rounds })).at(-1) ?? started(given);
    const reached = [
      rounds >= given.max && "rounds",
      cost >= given["max-cost"] && "cost",
      elapsed >= given["max-time"] && "time",
    ].find(Boolean);
    const step = stepOf(prepared(state), { now: elapsed * 1000, cost });
    assert.equal(step, reached ? `stop ${reached}` : "send");
  },
);

property(
  "a loop ends as done exactly when its check has passed",
  fc.array(fc.boolean(), { maxLength: 5 }),
  (passes) => {
    let state = measured(started({ check: "c", "until-done": true }), checked(false));
    for (const passed of passes) {
      state = judgedRound(measured(over(state, {}, { files: 1, doubted: false }), checked(passed)), 1000);
      assert.equal(stepOf(prepared(state)), passed ? "stop done" : "send");
      if (passed) return;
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
    command = parseCommand(typed);
  } catch (error) {
    return assert.ok(error instanceof Refusal, error);
  }
  assert.ok(typed.includes(command.goal ?? ""));
});

property("echoed options parse back to themselves, before or after a goal", options, (given) => {
  const echo = echoOptions(given);
  for (const typed of [`${echo} The goal`, `The goal ${echo}`]) {
    assert.deepEqual(parseCommand(typed), { goal: "The goal", options: given });
  }
});

const stateEntry = (data) => ({ type: "custom", customType: "pi-loop-state", data, timestamp: "2030-01-01" });

property("folding the written entries gives the state back", options, histories, (given, history) => {
  const log = emptyLog();
  for (const state of statesOf(given, history)) {
    const change = recordOf(log.state, state, FEATURES);
    if (change) fold(log, stateEntry(JSON.parse(JSON.stringify(change))), FEATURES);
    assert.deepEqual(log.state, state);
  }
});

const damaged = fc.oneof(
  fc.jsonValue(),
  fc.dictionary(fc.constantFrom(...Object.keys(INITIAL), "v"), fc.jsonValue(), { maxKeys: 2 }),
);

property(
  "arbitrary JSON never throws, in the fold or in what uses the state",
  fc.array(damaged),
  (entries) => {
    const log = emptyLog();
    for (const data of entries) fold(log, stateEntry(data), FEATURES);
    const state = { ...log.state, phase: "running" };
    assert.ok(next(state, facts()).do);
    assert.match(instruction(state), /^Loop round \d/);
    assert.match(statusLine(state, { count: 0 }), /^∞ loop #\d/);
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
    let state = turnedOn(INITIAL, "The first goal", {}, 0);
    const goals = [{ at: 0, text: state.goal }];
    let messages = [];
    let previous = [];
    let roundGoal;
    let timestamp = 0;
    const add = (message) => messages.push({ ...message, timestamp: ++timestamp });
    const reply = (stopReason, content) => add({ role: "assistant", stopReason, content });
    const instruct = () => {
      state = openedRound(state);
      roundGoal = state.goal;
      const details = { round: state.iteration, long: state.goal.length > 600 };
      add({ role: "custom", customType: "pi-loop-tick", content: instruction(state), details });
    };
    const request = () => {
      const context = shapeContext(messages, { state, goals }, true).map(({ role, content, summary }) => [
        role,
        content ?? summary,
      ]);
      assert.deepEqual(context.slice(0, previous.length), previous);
      assert.doesNotMatch(
        context.map(([role]) => role).join(" "),
        /(?:user|custom|Summary|Result) (?:user|custom)/,
      );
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
