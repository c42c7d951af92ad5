// Reading rounds from a session's entries.
import { openedRound } from "../../../features/policy/judge.ts";
import { INITIAL } from "../../../features/policy/stored.ts";
import { turnedOn } from "../../../features/policy/turn-on.ts";
import { headline } from "../../../features/rounds/replies.ts";
import { workIn } from "../../../features/rounds/work.ts";
import { readRounds } from "../../../index.ts";
import assert from "node:assert/strict";
import test from "node:test";
import { call, compaction, error, reply, tick, user } from "../../harness/entries.js";
import { emptyLog, ranRound, table } from "../../harness/states.js";

const edit = (path, more) => call("edit", { path }, more);

function settle(entries, seen) {
  const state = openedRound(turnedOn(INITIAL, "G", {}, 0));
  const rounds = readRounds([tick(1), ...entries], 8192, 4096);
  return ranRound({ ...emptyLog(), state }, rounds, seen);
}

test("entries group into rounds, and a retry continues its round", () => {
  const entries = [user("Before"), tick(1), ...edit("a"), error("500"), tick(1), ...edit("b"), reply("One.")];
  const rounds = readRounds([...entries, tick(2), reply("Two.")]);
  assert.deepEqual(
    rounds.map((round) => [round.number, workIn(round).edited, round.reply, round.finished, round.errors]),
    [
      [1, ["a", "b"], "One.", true, []],
      [2, [], "Two.", true, []],
    ],
  );
});

test("an outcome holds the round's time, cost, calls and first line", () => {
  const { outcome } = settle([...edit("a", { time: 1500 }), reply("\nFixed it.\nLOOP_DONE", {}, 4000)]);
  const { end, seconds, cost, tools, edited, report, claim } = outcome;
  assert.deepEqual(
    [end, seconds, cost, tools, edited, report, claim],
    ["finished", 4, 0.2, 1, 1, "Fixed it.", "done"],
  );
});

test("nothing said after a round changes it", () => {
  const aside = [user("A question"), ...edit("z"), reply("LOOP_BLOCKED")];
  for (const round of [[reply("LOOP_DONE")], [...edit("a"), reply("", { stopReason: "aborted" })]]) {
    assert.deepEqual(settle([...round, ...aside]).outcome, settle(round).outcome);
  }
});

test("a message that steers a running round is part of it", () => {
  assert.equal(settle([...edit("a"), user("Use tabs"), ...edit("b"), reply("Done.")]).outcome.edited, 2);
});

test("nested edits count; failed ones, the progress file and shell commands are no edit", () => {
  const nestedCalls = { calls: [{ name: "write", arguments: { path: "n" }, status: "ok" }] };
  const others = [edit("a", { isError: true }), edit("PROGRESS.md"), call("bash", { command: "ls > out" })];
  assert.deepEqual(
    workIn(readRounds([tick(1), ...others.flat(), ...call("code", {}, { nestedCalls })])[0]).edited,
    ["n"],
  );
});

test("a round that is not over says how it broke off", () => {
  assert.deepEqual(settle([...edit("a"), error("500 Down")]).hints, ["error"]);
  assert.deepEqual(settle(edit("a")).hints, ["interrupted"]);
  assert.equal(settle(edit("a"), { cut: "hung" }).outcome.end, "cut");
});

test("a reply cut short by a full window is an overflow, and one at the model's own limit is a round", () => {
  const cut = (input, output) => reply("I", { stopReason: "length", usage: { input, output } });
  for (const full of [cut(4200, 1), cut(4000, 90)]) assert.equal(settle([full]).failure.kind, "overflow");
  for (const own of [cut(100, 4096), cut(100, 500)]) assert.equal(settle([own]).outcome.end, "finished");
  const rambling = [cut(4200, 1), compaction("pi-loop-handover"), tick(1), cut(2000, 2000)];
  assert.equal(settle(rambling).outcome.end, "finished");
});

test("errors that differ only in their figures are the same error", () => {
  const { failure } = settle([error("500 Down"), error("400 bad req_1a"), error("400 bad req_2b")]);
  assert.deepEqual([failure.kind, failure.count, failure.repeats], ["poisoned", 3, 2]);
});

test("a round that overflows for the third time is cut", () => {
  const hop = [...edit("a"), error("400 prompt is too long"), compaction(), tick(1)];
  const after = (hops) => settle([...Array(hops).fill(hop).flat(), ...hop.slice(0, 3)]).outcome.cut;
  assert.deepEqual([after(2), after(3)], [undefined, "overflowing"]);
});

table("a round's one line", headline, [
  ["## Summary\n\nAdded the lexer.", "Added the lexer."],
  ["Done.\n\nHere's what I did:\n- **Fixed** the parser", "Fixed the parser"],
  ["✅ Round 3 complete!\n---\n```sh\nls\n```\n1. Split `a.js`", "Split `a.js`"],
  ["<think>\nHmm\n</think>\n# Faster scans", "Faster scans"],
  ["修好了解析器", "修好了解析器"],
  ["Done.", "Done."],
]);
