import { boxesIn, isWorkList, markdownFiles } from "../../../features/verify/lists.ts";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, relative } from "node:path";
import { after } from "node:test";
import { table } from "../../harness/states.js";

const folder = mkdtempSync(join(tmpdir(), "pi-loop-lists-"));
after(() => rmSync(folder, { recursive: true }));
mkdirSync(join(folder, "docs"));
for (const name of ["TODO.md", "docs/Plan.MD", "my list.md", "list.md", "任务.md", "план.md"])
  writeFileSync(join(folder, name), "");

table(
  "Markdown files in a text",
  (text) =>
    markdownFiles(text, [folder])
      .files.map((path) => relative(folder, path))
      .join(),
  [
    ["Do every item in TODO.md.", "TODO.md"],
    ["See (@docs/Plan.MD), then start", "docs/Plan.MD"],
    ["Work through “my list.md” today", "my list.md"],
    ["Work through my list.md today", "my list.md"],
    ["完成TODO.md中的所有任务", "TODO.md"],
    ["完成任务.md中的事，见docs/Plan.MD。", "任务.md,docs/Plan.MD"],
    ["TODO.md의 항목과 «план.md»", "TODO.md,план.md"],
    ["[the plan](./TODO.md#next)", "TODO.md"],
    ["Mend md5.js, NOTODO.md, old/TODO.md, TODO.mdx and TODO.md.bak", ""],
  ],
);

table("open boxes", (text) => boxesIn(text).open.join("|"), [
  ["- [ ] a\r\n\t* [ ] b\r\n1. [ ] c\n> + [ ] d", "[ ] a|[ ] b|[ ] c|[ ] d"],
  ["- [/] a\n- [-] b\n- [~] c\n- [] d", "[/] a|[-] b|[~] c|[] d"],
  ["- [x] a\n- [X] b\nUse - [ ] for a box\n```\n- [ ] c\n```\n<!--\n- [ ] d\n-->", ""],
  ["### [ ] Task 2\n## [x] Task 1\nTask 3\n[ ] no\n---", "[ ] Task 2"],
  ["| Done | What |\n|-|-|\n| [ ] | a |\n| [x] | b |\n| c | [ ] d |", "[ ] a|[ ] d"],
  ["| Name | Default |\n|-|-|\n| tags | [] |\n| ids | [] (none) |", ""],
  ["- a\n  - [ ] b\n\nText\n\n    - [ ] code\n\n- **[ ] c**", "[ ] b|[ ] c**"],
  ["- [1] A source\n- [?](help.md)\n- [✓] done", ""],
  ["- [ ] Parse <!--\n- [ ] b\n<!-- a note -->", "[ ] Parse <!--|[ ] b"],
]);

table("a work list by its name", (name) => isWorkList({ options: {}, boxes: {} }, folder, name), [
  ...[
    "TODO.md",
    "docs/fix_plan.md",
    "myTasks.md",
    "PRD-2.md",
    "to-do.md",
    "GOAL.md",
    "backlog.md",
    "tasks/001.md",
  ].map((name) => [name, true]),
  ...["README.md", "AGENT.md", "explanation.md", "planets.md", "multitasking.md"].map((name) => [
    name,
    false,
  ]),
]);
