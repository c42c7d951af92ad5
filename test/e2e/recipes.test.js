// Runs the commands of docs/recipes.md as they are printed there.

import { cpSync, existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../harness/sandbox.js";
import {
  assert,
  bash,
  commitAll,
  doing,
  rounds,
  say,
  scenario,
  sideBySide,
  startCommand,
  startPi,
  steps,
  until,
  write,
} from "../harness/scenario.js";

const PAGE = readFileSync(join(ROOT, "docs/recipes.md"), "utf8");

function blocks(heading) {
  const section = PAGE.split("\n## ").find((text) => text.startsWith(heading));
  return [...section.matchAll(/```\w+\n([^]*?)\n```/g)].map(([, code]) => code);
}

const PROJECT = {
  "package.json": '{ "scripts": { "test": "sh test/run.sh" } }',
  "test/run.sh": "test -f fixed\n",
  "src/a": "TODO one\nTODO two\n",
  "score.sh": blocks("Improve a figure")[0],
};
const installed = { packages: [ROOT] };

async function typeUntil(box, command, notice) {
  commitAll(box);
  const pi = await startPi(box);
  await pi.type(command);
  await pi.notice(notice);
  return pi;
}

function shell(box, script) {
  box.env.PATH = `${join(box.project, "bin")}:${join(ROOT, "node_modules/.bin")}:${box.env.PATH}`;
  return startCommand(box, ["-c", script], { command: "sh" });
}

sideBySide("recipes", () => {
  scenario(
    "fix until green",
    { files: PROJECT, script: doing("echo true > test/run.sh", "touch fixed") },
    async (box) => {
      await typeUntil(box, blocks("Fix until green")[0], /goal is met/);
      assert.equal(box.state().iteration, 2);
    },
  );

  const backlog = rounds({ report: (n) => (n === 3 ? "LOOP_DONE" : "One item less.") });
  scenario("a backlog", { files: { ...PROJECT, fixed: "" }, script: backlog }, async (box) => {
    await typeUntil(box, blocks("Work through")[0], /goal is met/);
    assert.equal(box.state().iteration, 3);
  });

  scenario(
    "improve a figure",
    { files: PROJECT, script: doing("echo TODO > src/b", "echo TODO two > src/a") },
    async (box) => {
      await typeUntil(box, blocks("Improve a figure")[1], /loop is on/);
      assert.match((await box.round(3)).instruction, /Best: 1, after round 2/);
      assert.equal(box.peek("src/b"), false);
    },
  );

  scenario("keep a build green", { files: PROJECT, script: doing("touch fixed") }, async (box) => {
    const pi = await typeUntil(box, blocks("Keep a build")[0], /loop is on/);
    await pi.shows(/#1 watching ↻ 29\ds/);
  });

  const planned = steps(
    write("GOAL.md", "x"),
    write("check.sh", "test -f done"),
    say("Ready."),
    bash("touch done"),
    say("Done."),
  );
  scenario(
    "plan strong, work local",
    { models: ["worker", "big-model", "local-model"], script: planned },
    async (box) => {
      const [prepare, work] = blocks("Plan with");
      const pi = await startPi(box);
      await pi.type(prepare);
      assert.ok(work.startsWith((await pi.notice(/then run/)).split("\n").at(-1)));
      await pi.type(work);
      await pi.notice(/goal is met/);
      assert.deepEqual([box.requests[0].model, box.requests[3].model], ["big-model", "local-model"]);
    },
  );

  scenario(
    "parallel loops",
    { settings: installed, script: rounds({ act: (n) => write("last", `${n}`) }) },
    async (box) => {
      commitAll(box);
      await (
        await shell(box, blocks("Parallel")[0])
      ).exit;
      assert.deepEqual([box.peek("../loop-parser/last"), box.peek("../loop-printer/last")], ["20", "20"]);
    },
  );

  scenario(
    "a GitHub Actions job's loop step",
    { files: PROJECT, script: doing("touch fixed") },
    async (box) => {
      cpSync(join(ROOT, "index.ts"), join(box.project, "tools/loop.ts"));
      Object.assign(box.env, { RUNNER_TEMP: box.root, GITHUB_STEP_SUMMARY: "summary" });
      const run = await shell(box, /run: \|\n([^]*?)\n +- run/.exec(blocks("A GitHub")[0])[1]);
      assert.equal(await run.exit, 0);
      assert.equal(box.peek("summary"), "Ending: done. Rounds: 1. Cost: $0.2.\n");
    },
  );

  const service = { ...PROJECT, "loop.sh": blocks("A systemd")[0] };
  const crash = doing("true", "[ -f crashed ] || { touch crashed; kill -9 $PPID; }; touch fixed");
  scenario(
    "a service's script resumes after a crash and marks the end",
    { files: service, settings: installed, script: crash },
    async (box) => {
      const ended = () => existsSync(join(box.project, ".loop/ended"));
      assert.deepEqual([await (await shell(box, "sh loop.sh")).exit, ended()], [137, false]);
      const run = await shell(box, "sh loop.sh");
      assert.deepEqual([await run.exit, ended()], [0, true]);
      assert.match(run.stderr, /#2 .*\$0\.50\/\$20/);
    },
  );

  const files = { "bin/push-to-phone": '#!/bin/sh\necho "$1 $2" > pushed\n' };
  const extensions = { "push.js": blocks("A push")[0] };
  scenario(
    "a push to the phone",
    { files, extensions, settings: installed, script: rounds() },
    async (box) => {
      await shell(box, 'pi -p "/loop Work --max 1"');
      assert.match(await until(() => box.peek("pushed")), /^ended The loop is off: the --max limit/);
    },
  );
});
