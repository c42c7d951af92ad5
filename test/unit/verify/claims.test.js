import { claimIn } from "../../../features/verify/claims.ts";
import { table } from "../../harness/states.js";
import replies from "../../fixtures/replies.json" with { type: "json" };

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

const claimOf = (reply) => (claimIn(reply) === "unclear" ? undefined : claimIn(reply));

table("claims", claimOf, [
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
