import { claimIn } from "../../../features/verify/claims.ts";
import { table } from "../../harness/states.js";
import replies from "../../fixtures/replies.json" with { type: "json" };

table("a claim is the marker alone on the last line", claimIn, [
  ...replies.claims.map(({ text, claim }) => [text, claim ?? "unclear"]),
  ...[
    "Fine.\r\nLOOP_DONE\r\n",
    "__LOOP_DONE__",
    "## LOOP_DONE",
    "```\nx\n```\n* LOOP_DONE.",
    '"Quoted."\nLOOP_DONE',
    "LOOP_BLOCKED: no key\nFound it.\nLOOP_DONE",
  ].map((reply) => [reply, "done"]),
  ...[
    "LOOP_DONE: 5 of 5 tests pass",
    "LOOP_DONE (almost)",
    "LOOP_DONE?",
    "LOOP_DONE\nNot really.",
    "That is all, so LOOP_DONE",
    "I will not say LOOP_DONE yet",
    "LOOP_DONE_SOON",
    "> LOOP_DONE",
    "    LOOP_DONE",
    "```\nLOOP_DONE\n```",
    "~~~sh\nLOOP_DONE",
    "“The rule says\nLOOP_DONE\nends it.”",
    "<think>\nLOOP_DONE",
  ].map((reply) => [reply, "unclear"]),
  ["- LOOP_BLOCKED: no key", "blocked"],
  ["LOOP_DONE\nLOOP_BLOCKED: no key", "blocked"],
  ["LOOP_BLOCKED: none", undefined],
  ["LOOP_BLOCKED is for later", undefined],
]);
