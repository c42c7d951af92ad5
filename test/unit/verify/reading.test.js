import * as loop from "../../../index.ts";
import { table } from "../../harness/states.js";
import replies from "../../fixtures/replies.json" with { type: "json" };

const { claimIn, openBoxesIn } = loop.internals;

table("doubtful claims are unclear", claimIn, [
  ...[
    "LOOP_DONE: 3 of 5 tests pass",
    "LOOP_DONE (almost)",
    "LOOP_DONE: false",
    "LOOP_DONE - tests still fail",
    "When all is green I will write:\nLOOP_DONE",
    "LOOP_DONE\nNot really.",
    "LOOP_DONE\nLOOP_DONE: pending",
    "That is all, so LOOP_DONE",
  ].map((reply) => [reply, "unclear"]),
  ["LOOP_DONE: 5 of 5 tests pass", "done"],
  ["LOOP_BLOCKED: none", undefined],
]);

table("claims", loop.readClaim, [
  ...replies.claims.map(({ text, claim }) => [text, claim ?? undefined]),
  ...[
    "LOOP_DONE",
    "Fine.\r\nLOOP_DONE\r\n",
    "**LOOP_DONE**",
    "__LOOP_DONE__",
    "1. LOOP_DONE: no failures remain",
    "```\nx\n```\n* LOOP_DONE.",
    '"Quoted."\nLOOP_DONE',
  ].map((reply) => [reply, "done"]),
  ["- LOOP_BLOCKED: no key", "blocked"],
  ...[
    "I will not say LOOP_DONE yet",
    "LOOP_DONE is premature",
    "LOOP_DONE: not yet",
    "**LOOP_DONE**: no",
    "LOOP_DONE? Hardly.",
    "LOOP_DONE once the tests pass",
    "LOOP_DONE_SOON",
    "> LOOP_DONE",
    "`LOOP_DONE`",
    "    LOOP_DONE",
    "```\nLOOP_DONE\n```",
    "````\n```\nLOOP_DONE\n```\n````",
    '```\nprint("```")\nLOOP_DONE\n```',
    "~~~sh\nLOOP_DONE",
    "“The rule says\nLOOP_DONE\nends it.”",
    "<think>\nLOOP_DONE\n</think>\nStill working.",
  ].map((reply) => [reply, undefined]),
]);

table("scores", (output) => loop.readScore(loop.findScore(output) ?? ""), [
  ["SCORE: 87", 87],
  ["\ufeffscore:87.5\r\n", 87.5],
  ["\x1b[1mScore:\x1b[0m \x1b[31m-3\x1b[0m", -3],
  ["SCORE: -   12", -12],
  ["SCORE: -0", 0],
  ["SCORE: −.5", -0.5],
  ["SCORE: 1e3", 1000],
  ["SCORE: 87% of lines", 87],
  ["SCORE: 1\nSCORE: 2\nHIGH SCORE: 3", 2],
  ...[
    "SCORE: 87,5",
    "SCORE: 87.25,5",
    "SCORE: 12 345",
    "SCORE: 1.2.3",
    "SCORE: 1\nSCORE:",
    "SCORE: 1e999",
    "no score",
  ].map((output) => [output, undefined]),
]);

table("named scores", ([name, output]) => loop.readScore(loop.findScore(output, name) ?? ""), [
  ...replies.scores.map(({ line, name, score }) => [[name, line], score ?? undefined]),
  [["time (ms)", "time (ms) = 3\r\ntime (ms) = 4\r\nSCORE: 9"], 4],
  [["a.b", "axb: 1"], undefined],
]);

table("a verdict's cause is unchanged", loop.readVerdict, [
  ...replies.verdicts.flatMap(({ text, cause }) => (cause ? [[text, `FAIL: ${cause}`]] : [])),
  ["**FAIL:** `_x` is *unset*\n- and so is y", "FAIL: `_x` is *unset*\n- and so is y"],
]);

table("verdicts", (answer) => loop.readVerdict(answer).split(":")[0], [
  ...replies.verdicts.map(({ text, verdict }) => [text, verdict ?? "no verdict"]),
  ["PASS, but two tests are skipped", "no verdict"],
  ["<think>\nFAIL: maybe\n</think>\nPASS", "PASS"],
  ["PASS", "PASS"],
  ["The tests cover it.\r\n**PASS**\r\n", "PASS"],
  ["PASS: all is there", "PASS"],
  ["FAIL: it does not PASS", "FAIL"],
  ["PASS\nFAIL: on second thought", "FAIL"],
  ["PASS or FAIL", "no verdict"],
  ["It does not PASS", "no verdict"],
  ["PASS is impossible here", "no verdict"],
  ["", "no verdict"],
]);

table("sparklines", (scores) => loop.sparkline(scores, 4), [
  [[], ""],
  [[5, 5], "▁▁"],
  [[0, 9, 9, 1, 9, 9, 4, 9, 9, 7], "▁▂▅█"],
]);

table("open boxes", (text) => openBoxesIn(text).join("|"), [
  ["- [ ] a\r\n\t* [ ] b\r\n1. [ ] c\n> + [ ] d", "a|b|c|d"],
  ["- [x] a\n- [X] b\nUse - [ ] for a box\n```\n- [ ] c\n```\n<!--\n- [ ] d\n-->", ""],
  ["- [ ] Parse <!--\n- [ ] b\n<!-- a note -->", "Parse <!--|b"],
]);
