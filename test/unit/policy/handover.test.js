import assert from "node:assert/strict";
import test from "node:test";
import { memoryText } from "../../../features/policy/memory.ts";
import { INITIAL } from "../../../features/policy/stored.ts";
import { roomFor } from "../../../features/runtime/window.ts";
import { readRounds } from "../../../index.ts";
import { call, reply, tick } from "../../harness/entries.js";
import { checked, instruction } from "../../harness/states.js";

const upTo = (n) => Array.from({ length: n }, (_, i) => i + 1);
const history = (count, report) =>
  readRounds(upTo(count).flatMap((n) => [tick(n), ...call("edit", { path: `f${n}` }), reply(report(n))]));

function handover(rounds, texts, progress, rows = [], room = 1) {
  return memoryText(
    { reply: "", notes: [], rounds, rows, said: texts.map((text) => ({ text })), progress },
    room,
  );
}

test("a handover holds ten rounds, the user's words and the progress file, in that order", () => {
  const text = handover(
    history(12, (n) => `Did ${n}.`),
    ["Use tabs"],
    "Next: the lexer",
  );
  assert.match(text, /Round 3 \(1 tool call; changed f3\): Did 3\.[^]*Round 12 [^]*- Use tabs[^]*the lexer$/);
  assert.doesNotMatch(text, /Round 2 /);
});

test("a handover lists each round's score and fate, and older ideas that were taken back", () => {
  const rows = upTo(12).map((round) => ({
    round,
    score: round,
    fate: round % 2 ? "back" : "kept",
    report: `Idea ${round}`,
  }));
  const text = handover(history(12, String), [], "", rows);
  assert.match(
    text,
    /Round 1 \(score 1, taken back\): Idea 1\n[^]*Round 11 .*score 11, taken back.*\n.*score 12, kept/,
  );
  assert.doesNotMatch(text, /Round 2 /);
});

test("the handover and the check's tail are sized to the window", () => {
  const long = "word ".repeat(5000);
  const state = {
    ...INITIAL,
    goal: "G",
    options: { check: "c" },
    check: checked(false),
    output: long.slice(0, 4000),
  };
  const sizes = [8192, 16_384, 24_576, 128_000].map((window) => {
    const room = roomFor(state, window);
    const summary = handover(
      history(12, () => long),
      Array(30).fill(long),
      long,
      [],
      room,
    );
    assert.ok(summary.length <= 24_001);
    const tokens = (summary.length + instruction(state, window).length) / 3;
    assert.ok(tokens < (window - 4096 - 1600) / 2, `${tokens} tokens in ${window}`);
    assert.match(summary, /Round 12 [^]*What the user said/);
    return tokens;
  });
  assert.deepEqual(
    sizes,
    sizes.toSorted((a, b) => a - b),
  );
});
