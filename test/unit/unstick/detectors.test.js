import {
  feedStream,
  isDegenerate,
  isNearCopy,
  NEW_STREAM,
  runDetector,
} from "../../../features/unstick/detectors.ts";
import { table } from "../../harness/states.js";

const report = (n) =>
  `I ran the ${n} tests again and ${n} of them still fail, so I will look at the parser next.`;
table("near copies", ([a, b]) => isNearCopy(a, b), [
  [[report(3), report(45)], true],
  [["我又运行了3个测试，它们仍然失败。", "我又运行了12个测试，它们仍然失败。"], true],
  [[report(3), "I ran the 3 tests again and they pass now that the lexer keeps its quotes."], false],
  [["I ran the 3 tests again", report(3)], false],
  [["", ""], false],
]);

function degenerates(text) {
  let stream = NEW_STREAM;
  return text.match(/[^]{1,5}/gu).some((chunk) => isDegenerate((stream = feedStream(stream, chunk))));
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
