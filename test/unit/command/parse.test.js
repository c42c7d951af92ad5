import { complete } from "../../../features/command/help.ts";
import { parseCommand } from "../../../features/command/parse.ts";
import { commandMeant, unknownCommand } from "../../../features/command/slips.ts";
import { fillTemplate } from "../../../features/command/templates.ts";
import { mergeOptions } from "../../../features/options/table.ts";
import { asksToStop } from "../../../features/remote/messages.ts";
import { Refusal } from "../../../index.ts";
import assert from "node:assert/strict";
import test from "node:test";
import { table } from "../../harness/states.js";
import habits from "../../fixtures/habits.json" with { type: "json" };
import shared from "../../fixtures/command-lines.json" with { type: "json" };

const MORE = [
  { typed: "Tidy up\u00a0--max\u00a03", goal: "Tidy up", options: { max: 3 } },
  { typed: "\ufeffTidy up\t--MAX 3", goal: "Tidy up", options: { max: 3 } },
  { typed: "Tidy up –max 3", goal: "Tidy up", options: { max: 3 } },
  {
    typed: "Go —check “grep -q ‘ok’ log —silent” —max 2",
    goal: "Go",
    options: { check: "grep -q 'ok' log --silent", max: 2 },
  },
  { typed: "Go —check “echo “a” -n” —max 2", goal: "Go", options: { check: 'echo "a" -n', max: 2 } },
  { typed: "—check “npm test” Fix “it” —max 2", goal: "Fix “it”", options: { check: "npm test", max: 2 } },
  { typed: "—check “npm test” Fix it", goal: "Fix it", options: { check: "npm test" } },
  { typed: "Go --check ‘npm test’", goal: "Go", options: { check: "npm test" } },
  {
    typed: "'tis the '90s --max 3 --check 'npm test'",
    goal: "'tis the '90s",
    options: { max: 3, check: "npm test" },
  },
  {
    typed: 'Fit 27" and "wide --max 3 --check "make"',
    goal: 'Fit 27" and "wide',
    options: { max: 3, check: "make" },
  },
  { typed: "Fix the ` character --max 3", goal: "Fix the ` character", options: { max: 3 } },
  { typed: "Say 'don't --max 3' aloud", goal: "Say 'don't --max 3' aloud" },
  { typed: "Run\n```\nx `y` --max 3\n```", goal: "Run\n```\nx `y` --max 3\n```" },
  { typed: "Make npm test -- --check pass", goal: "Make npm test -- --check pass", warns: "--check" },
  { typed: "Fix it -- quickly --max 3", refused: "put it first: /loop --max 3 <goal>" },
  { typed: 'Fix it -- it is slow --max-cost $0.3 --check "make" --until-done', refused: "/loop -- <goal>" },
  { typed: "Fix it -- now —max-time 2 hours", refused: "part of the goal" },
  { typed: "Fix it -- now --max-time 30", refused: "part of the goal" },
  { typed: "Fix the ` character --max-cost 0.3 --check `make`", refused: "part of the goal" },
  {
    typed: 'Fix "it --patience 3 --protect "test"',
    goal: 'Fix "it',
    options: { patience: 3, protect: "test" },
  },
  { typed: "Fix it -- --max 3 is the flag", goal: "Fix it -- --max 3 is the flag", warns: "--max" },
  { typed: "Document `run --max-cost 5`", goal: "Document `run --max-cost 5`" },
  { typed: 'Document "run --max 5"', goal: 'Document "run --max 5"' },
  {
    typed: "--max 1 -- document the flag --max-cost 5",
    goal: "document the flag --max-cost 5",
    options: { max: 1 },
  },
  {
    typed: "Go --check ./bench.sh --until-done",
    goal: "Go",
    options: { check: "./bench.sh", "until-done": true },
  },
  { typed: "Go --check=prüfe.sh", goal: "Go", options: { check: "./prüfe.sh" } },
  { typed: "Go --check ./bench.sh fast", refused: "quotes" },
  { typed: "Go --check ./a;b", refused: "quotes" },
  { typed: "Add a --check flag", refused: "quotes" },
  { typed: 'Go --completion-promise "OK"', goal: 'Go --completion-promise "OK"', warns: "--until-claimed" },
  { typed: "--completion-promise OK Go", refused: "--until-claimed" },
  { typed: "prepare the release", goal: "prepare the release" },
  { typed: "prepare --model big", options: { model: "big", prepare: true } },
  {
    typed: "--until-done=off --check off --delay 0",
    options: { "until-done": null, check: null, delay: null },
  },
  { typed: "--fresh off", options: { fresh: null } },
  { typed: "Go --max-time 2H --delay 1.5min", goal: "Go", options: { "max-time": 7200, delay: 90 } },
  { typed: "Stop.", verb: "off-now" },
  { typed: "constructor", goal: "constructor" },
  { typed: "--max 3 stop", refused: "no options" },
  { typed: "Go -max 3", refused: "--max" },
  { typed: "Go --mxa 3", refused: "--max" },
  { typed: "Go --max_cost 3", refused: "--max-cost" },
  { typed: "Go --max3", refused: "--max" },
  { typed: "Go -- max 3", refused: "--max" },
  { typed: "Go--max 3", refused: "--max" },
  { typed: "Go --max 3x", refused: "--max" },
  { typed: "Go --max -1", refused: "--max" },
  { typed: "Go --max-time 1h30", refused: "unit" },
  { typed: "Go --max-time 2 hours", goal: "Go", options: { "max-time": 7200 } },
  { typed: "--max-time 1 hour and 30 minutes Go", goal: "Go", options: { "max-time": 5400 } },
  {
    typed: "--max-time 1h 3d printing",
    goal: "3d printing",
    options: { "max-time": 3600 },
    warns: "--delay",
  },
  { typed: "--max 10 rounds Go", goal: "Go", options: { max: 10 } },
  { typed: "--max-cost 5 dollars Go", goal: "Go", options: { "max-cost": 5 } },
  { typed: "--max 10 minutes Go", refused: "--max" },
  { typed: "--max-cost 5 euros Go", refused: "dollars" },
  { typed: "--delay 500 ms", refused: "--delay" },
  { typed: "--interval 5m Go", refused: "--delay" },
  { typed: "Go --max-cost 1 -n 2", refused: "--max" },
  ...["quit", "ABORT!", "halt now", "kill it", "Cancel the loop.", "please stop"].map((typed) => ({
    typed,
    verb: "off-now",
  })),
  { typed: "kill the zombie processes", goal: "kill the zombie processes" },
  { typed: "finish it", goal: "finish it" },
  { typed: 'Go --file @"my spec.md"', goal: "Go", options: { file: "my spec.md" } },
  {
    typed: "make --keep-best the default --max 2",
    goal: "make --keep-best the default",
    options: { max: 2 },
    warns: "--keep-best",
  },
  {
    typed: "document --minimize and --noise in the README",
    goal: "document --minimize and --noise in the README",
    warns: "--minimize",
  },
  {
    typed: 'Go --check "c" --minimize p95 --noise 2 % --keep-best --protect "test *.json"',
    goal: "Go",
    options: { check: "c", minimize: "p95", noise: "2%", "keep-best": true, protect: "test *.json" },
  },
  { typed: "Go --watch", refused: "needs --check" },
  { typed: "Go --keep-best", refused: "needs --check" },
  { typed: 'Go --check "c" --watch --until-done', refused: "--until-done" },
  { typed: 'Go --check "c" --minimize a --maximize b', refused: "--maximize" },
  { typed: 'Go --check "c" --noise lots', refused: "--noise" },
  { typed: "Go --file --max 3", refused: "--file" },
  { typed: "Go --fresh=maybe", refused: "--fresh" },
  { typed: 'Go --check ""', refused: "--check" },
  { typed: 'Go --check "echo "a" b"', refused: "quot" },
  { typed: "Go --max 3 --verbose", refused: "--verbose" },
];

const HABITS = habits.cases.map((habit) => ({ ...habit, verb: habit.acts?.replace("/loop-", "") }));

for (const { typed, refused, warns, options = {}, goal, verb } of [...shared.cases, ...HABITS, ...MORE]) {
  test(`/loop ${JSON.stringify(typed)}`, () => {
    if (refused) {
      const attempt = () => mergeOptions({}, parseCommand(typed).options);
      return assert.throws(attempt, (error) => error instanceof Refusal && error.message.includes(refused));
    }
    const command = parseCommand(typed);
    assert.deepEqual([command.goal, command.verb, command.options], [goal, verb, options]);
    assert.ok(warns ? command.warning.includes(warns) : !command.warning);
  });
}

test("a goal may have 100,000 characters and no more", () => {
  assert.equal(parseCommand(`${"x".repeat(100_000)} --max 1`).goal.length, 100_000);
  assert.throws(() => parseCommand("x".repeat(100_001)), /100,000/);
  assert.throws(() => parseCommand(`'${"x".repeat(20_000_000)}`), /100,000/);
});

test("verbs complete at the start, and options anywhere", () => {
  const values = (typed) => complete(typed)?.map(({ value }) => value) ?? [];
  assert.deepEqual(values("stat"), ["status", "stats"]);
  assert.deepEqual(values("Fix it --max-"), ["Fix it --max-cost", "Fix it --max-time"]);
  for (const typed of ["", "Fix stat", "Fix it ", "off", "Fix it --fresh"])
    assert.deepEqual(values(typed), []);
});

test("a prompt template is filled in once, as Pi does it", () => {
  const template = "$1|$2|$3|$@|$ARGUMENTS|${3:-none}|${@:2}|${@:1:1}";
  assert.equal(fillTemplate(template, '$2 "b c"'), "$2|b c||$2 b c|$2 b c|none|b c|$2");
});

table("slips of a command", commandMeant, [
  ...["stauts", "Staus?", "statu", "/status"].map((goal) => [goal, "/loop status"]),
  ...["stpo", "sotp it now", "stopp!"].map((goal) => [goal, "/loop stop"]),
  ["pasue", "/loop pause"],
  ["hlep", "/loop help"],
  ["branch", "/loop-branch"],
  ...["refactor", "lint", "stop the leak", "step through the parser"].map((goal) => [goal, undefined]),
]);

table("messages that ask to stop", asksToStop, [
  ...[
    "Please wrap up and stop.",
    "stop",
    "OK, that's enough for today",
    "Can you stop now?",
    "wrap it up",
    "End the loop please",
    "Stop after this one",
    "We’re done.",
  ].map((text) => [text, true]),
  ...[
    "Stop using tabs",
    "Add a stop button",
    "Add a newline at the end.",
    "use tabs",
    `${"Long. ".repeat(30)}Stop.`,
  ].map((text) => [text, false]),
]);

table("a goal that only resembles a verb", commandMeant, [
  ...["Mend it", "Send it now", "Parse it", "Step it"].map((goal) => [goal, undefined]),
  ["stip it", "/loop stop"],
]);

table("an unknown command", (name) => /mean (.*)\?/.exec(unknownCommand(name).message)?.[1], [
  ...["stop", "of", "off_now", "OFF.", "kill"].map((name) => [name, "/loop-off or /loop-off-now"]),
  ["status", "/loop status"],
  ["resume", "/loop resume"],
  ["brnach", "/loop-branch"],
  ["tel", "/loop-tell"],
  ["frobnicate", undefined],
]);

test("an option that is given twice is refused", () => {
  assert.throws(() => parseCommand('Fix it --check "a" --check "b"'), /twice.*"first && second"/);
  for (const typed of ["--max 1 Fix it --MAX=2", "--fresh --fresh=off"])
    assert.throws(() => parseCommand(typed), /twice/);
});
