import assert from "node:assert/strict";
import test from "node:test";
import * as loop from "../../index.ts";
import errors from "../fixtures/provider-errors.json" with { type: "json" };
import replies from "../fixtures/replies.json" with { type: "json" };

const { claimIn, isHopeless, readReset, runDetector } = loop.internals;
const NEW_YEAR = Date.parse("2030-01-01T00:00:00Z");

function table(name, read, rows) {
  test(name, () => {
    for (const [input, expected] of rows) assert.equal(read(input), expected, JSON.stringify(input));
  });
}

test("provider errors are classed, with the status from the response or from the text", () => {
  for (const { status, text, kind } of errors.cases) {
    const read = (errorMessage, http) =>
      loop.errorKind({ stopReason: "error", errorMessage }, http).replace(/limit|transient/, "retry");
    assert.equal(read(text, status ?? undefined), kind, text);
    if (!status) continue;
    assert.equal(read(`${status} ${text}`), kind, text);
    assert.equal(read(`Some API error (${status}): ${text}`), kind, text);
  }
});

table("stated reset times", (text) => readReset(text, NEW_YEAR), [
  ...errors.cases.map(({ text, resetSeconds = 0 }) => [text, resetSeconds]),
  ["Server requested 3600s retry delay", 3600],
  ["Please wait 2 hours, 5 minutes before retrying", 7500],
  ["You will regain access on 2030-01-01 at 02:00 UTC.", 7200],
  [`{"headers":{"X-RateLimit-Reset":"${NEW_YEAR + 90_000}"}}`, 90],
  ["Your limit resets at 2029-12-31T00:00:00Z", 0],
  ["Try again in a while.", 0],
  ["Try again in 5 more ways", 0],
]);

table(
  "errors that a headless start gives up on",
  (errorMessage) => isHopeless({ stopReason: "error", errorMessage, timestamp: NEW_YEAR }),
  [
    ["401 Invalid API key", true],
    ["400 Your credit balance is too low to access the API.", true],
    ["402 Payment required", true],
    ["400 You're out of extra usage. Resets in 2h.", false],
    ["429 The usage limit has been reached", false],
    ["400 prompt is too long", false],
  ],
);

table("Retry-After", (header) => loop.readRetryAfter(header, NEW_YEAR), [
  ["8", 8],
  ["Tue, 01 Jan 2030 00:01:00 GMT", 60],
  ["Mon, 01 Jan 2029 00:00:00 GMT", 0],
  ["soon", 0],
  [undefined, 0],
]);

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

const report = (n) =>
  `I ran the ${n} tests again and ${n} of them still fail, so I will look at the parser next.`;
table("near copies", ([a, b]) => loop.isNearCopy(a, b), [
  [[report(3), report(45)], true],
  [["我又运行了3个测试，它们仍然失败。", "我又运行了12个测试，它们仍然失败。"], true],
  [[report(3), "I ran the 3 tests again and they pass now that the lexer keeps its quotes."], false],
  [["I ran the 3 tests again", report(3)], false],
  [["", ""], false],
]);

function degenerates(text) {
  let stream = loop.NEW_STREAM;
  return text
    .match(/[^]{1,5}/gu)
    .some((chunk) => loop.isDegenerate((stream = loop.feedStream(stream, chunk))));
}

table("degenerate streams, at their thresholds", degenerates, [
  ...[
    ["Let me look at `src/a.ts` (again). ", 6],
    ["Wait.\n\n", 6],
    ["我需要再检查一下。", 6],
    ["もう一度確認します。", 6],
    ["and so on ", 8],
    ["the ", 16],
  ].flatMap(([unit, times]) => [
    [`Here we go: ${unit.repeat(times)}`, true],
    [`Here we go: ${unit.repeat(times - 1)}`, false],
  ]),
  [`\`\`\`\ncode\n\`\`\`\n${"It is fine. It is not. ".repeat(6)}`, true],
  [`It is no no no no no no no good. `.repeat(6), true],
]);

table(
  "code, tables, rulers and logs are not degenerate",
  degenerates,
  [
    "| none | none |\n".repeat(50),
    "yes | no\n".repeat(50),
    "name,none,0\n".repeat(50),
    "0 ".repeat(500),
    "0.0, ".repeat(500),
    "=-".repeat(500),
    "─".repeat(500),
    ". ".repeat(500),
    `\`\`\`\n${"Say it again.\n".repeat(50)}\`\`\``,
    "    retry again.\n".repeat(50),
    "counter.increment();\n".repeat(50),
    "print(row)\n".repeat(50),
    `const row = [${"null, ".repeat(200)}];`,
    "2030-01-01 12:00:00 Connection refused.\n".repeat(50),
    "[worker] Connection refused.\n".repeat(50),
    "WARN Connection refused.\n".repeat(50),
    "warning: unused variable.\n".repeat(50),
    Array.from({ length: 50 }, (_, i) => `Test ${i} passed. `).join(""),
  ].map((text) => [text, false]),
);

function runsOn(text) {
  const detect = runDetector(2000);
  return text.match(/[^]{1,7}/g).some((chunk) => detect(chunk));
}

table("a short unit without end, whatever it is", runsOn, [
  ...["!", "G", "\n", " ", "abc", "😀", "<|pad|>", "0, "].flatMap((unit) => [
    [`Here: ${unit.repeat(2100 / unit.length)}`, true],
    [`Here: ${unit.repeat(1900 / unit.length)}.`, false],
  ]),
  [`${"=".repeat(120)}\nA heading\n`.repeat(100), false],
  ["| 0 | 0 |\n".repeat(500), false],
  ["| 0 | 0 |\n".repeat(2100), true],
  [Buffer.from(Array.from({ length: 9000 }, (_, i) => (i * i) % 251)).toString("base64"), false],
]);

const call = (command, text = "") => ({
  name: "bash",
  args: { command },
  result: [{ type: "text", text }],
  failed: false,
});
const round = (calls, reply = "") => ({ calls, reply });
const progress = (text) => ({
  name: "write",
  args: { path: "PROGRESS.md", content: text },
  result: [],
  failed: false,
});
const others = (count) => Array.from({ length: count }, (_, i) => round([call(`ls ${i}`)]));

table("repeated rounds", (rounds) => loop.repeatsItself(rounds.at(-1), rounds.slice(0, -1)), [
  [[round([call("a")]), ...others(4), round([call("a")])], true],
  [[round([call("a")]), ...others(5), round([call("a")])], false],
  [[round([call("test", "3 failed in 1.2s")]), round([call("test", "3 failed in 1.4s")])], true],
  [[round([call("test", "3 failed")]), round([call("test", "2 failed")])], false],
  [[round([call("a"), progress("1")]), round([call("a"), progress("2")])], true],
  [[round([call("a")], report(1)), round([call("b 2>&1 >/dev/null"), progress("2")], report(2))], true],
  ...[
    "sed -i s/a/b/ f",
    "echo x >> f",
    "cat > f <<EOF",
    "npx prettier --write .",
    "git apply p",
    "echo x > f; echo y >> PROGRESS.md",
  ].map((command) => [[round([call("a")], report(1)), round([call(command)], report(2))], false]),
]);

table("sparklines", (scores) => loop.sparkline(scores, 4), [
  [[], ""],
  [[5, 5], "▁▁"],
  [[0, 9, 9, 1, 9, 9, 4, 9, 9, 7], "▁▂▅█"],
]);
