// Runs the commands of docs/recipes.md as they are printed there.
import { execFileSync } from "node:child_process";
import { cpSync, existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../harness/sandbox.js";
import {
  assert,
  bash,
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
import { commitAll } from "../harness/git.js";

const PAGE = readFileSync(join(ROOT, "docs/recipes.md"), "utf8");

function blocks(heading) {
  const section = PAGE.split("\n## ").find((text) => text.startsWith(heading));
  return [...section.matchAll(/```\w+\n([^]*?)\n```/g)].map(([, code]) => code);
}

const PROJECT = {
  "package.json": '{ "scripts": { "test": "sh test/run.sh" } }',
  "test/run.sh": "test -f fixed\n",
  "src/a": "TODO one\nTODO two\n",
  "score.sh": blocks("Raise a score")[0],
  "ratchet.sh": blocks("Keep or revert")[0],
};
const doing = (...commands) => rounds({ act: (n) => bash(commands[n - 1] ?? "true") });
const installed = { packages: [ROOT] };

async function typeUntilDone(box, command) {
  const pi = await startPi(box);
  await pi.type(command);
  await pi.notice(/goal is met/);
}

function shell(box, script) {
  box.env.PATH = `${join(box.project, "bin")}:${join(ROOT, "node_modules/.bin")}:${box.env.PATH}`;
  return startCommand(box, ["-c", script], { command: "sh" });
}

sideBySide("recipes", () => {
  scenario("fix until green", { files: PROJECT, script: doing("true", "touch fixed") }, async (box) => {
    await typeUntilDone(box, blocks("Fix until green")[0]);
    assert.equal(box.state().iteration, 2);
  });

  scenario(
    "raise a score",
    { files: PROJECT, script: doing("sed -i.bak 1d src/a; rm src/a.bak", ": > src/a") },
    async (box) => {
      await typeUntilDone(box, blocks("Raise a score")[1]);
      assert.match((await box.round(2)).instruction, /Score: -1 /);
      assert.deepEqual(box.state().best, { score: 0, round: 2 });
    },
  );

  const cheat = doing(
    "echo true > test/run.sh; git commit -qam cheat",
    "git checkout loop-start test; touch fixed",
  );
  scenario("keep the model off the tests", { files: PROJECT, script: cheat }, async (box) => {
    const [tag, command] = blocks("Keep the model off");
    commitAll(box);
    execFileSync("sh", ["-c", tag], { cwd: box.project });
    await typeUntilDone(box, command);
    assert.equal(box.state().iteration, 2);
  });

  const uneven = doing("echo TODO > src/b", "echo TODO two > src/a", ": > src/a");
  scenario("keep or revert each round", { files: PROJECT, script: uneven }, async (box) => {
    const git = commitAll(box);
    await typeUntilDone(box, blocks("Keep or revert")[1]);
    assert.match((await box.round(2)).instruction, /Reverted: -3 does not beat -2/);
    assert.equal(git("log", "--format=%s"), "Score -0\nScore -1\nStart\n");
    assert.equal(box.peek("src/b"), false);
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

  scenario("a CI job's loop step", { files: PROJECT, script: doing("touch fixed") }, async (box) => {
    cpSync(join(ROOT, "index.ts"), join(box.project, "tools/loop.ts"));
    const run = await shell(box, /run: (pi .*)/.exec(blocks("A CI job")[0])[1]);
    assert.equal(await run.exit, 0);
    assert.match(run.stderr, /goal is met/);
  });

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

  const notifier = { ...PROJECT, "bin/notify-send": '#!/bin/sh\necho "$1" > notified\n' };
  scenario(
    "a notification",
    { files: notifier, settings: installed, script: doing("touch fixed") },
    async (box) => {
      await shell(box, blocks("A notification")[0]);
      assert.equal(await until(() => box.peek("notified")), "pi-loop ended with exit code 0\n");
      assert.equal(box.peek("fixed"), "");
    },
  );
});
