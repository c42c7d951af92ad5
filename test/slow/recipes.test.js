// Runs the commands of docs/recipes.md as they are printed there.

import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { copyPackage } from "../harness/copies.js";
import { ROOT } from "../harness/sandbox.js";
import {
  assert,
  bash,
  commitAll,
  doing,
  gitIn,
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

const JOBS = readFileSync(join(ROOT, "README.md"), "utf8").match(/^\/loop .* --max-cost .*/gm);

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

/** The project gets a remote, in a folder beside it. */
function withRemote(box) {
  const git = commitAll(box);
  git("init", "-q", "--bare", "../remote");
  git("remote", "add", "origin", join(box.root, "remote"));
  git("push", "-q", "origin", "main");
  return gitIn(box, join(box.root, "remote"));
}

async function finish(box, script) {
  const run = await shell(box, `set -e\n${script}`);
  assert.equal(await run.exit, 0, run.stderr);
  return run;
}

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
      await typeUntil(box, JOBS[1], /goal is met/);
      assert.equal(box.state().iteration, 2);
    },
  );

  const backlog = steps(
    ...["One item less.", "One item less.", "LOOP_DONE"].flatMap((report, i) => [
      write(`item${i}`, "done"),
      say(report),
    ]),
  );
  scenario("a backlog", { files: { ...PROJECT, fixed: "" }, script: backlog }, async (box) => {
    await typeUntil(box, JOBS[2], /goal is met/);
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
    await pi.shows(/watching ↻ 29\ds/, 1);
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
      commitAll(box);
      const pi = await startPi(box);
      await pi.type(prepare);
      assert.ok(work.startsWith((await pi.notice(/then run/)).split("\n").at(-1)));
      await pi.type(work);
      await pi.notice(/goal is met/);
      assert.deepEqual([box.requests[0].model, box.requests[3].model], ["big-model", "local-model"]);
    },
  );

  // The first look finds no run yet, a run takes its time, and only the one that starts last can fail.
  const gh = `#!/bin/sh
    case $2 in
      list) echo >> ../looks; test $(wc -l < ../looks) -gt 1 && echo 7; test $(wc -l < ../looks) -gt 2 && echo 8 ;;
      watch) sleep 0.2; test $3 = 7 || git -C ../remote cat-file -e main:fixed ;;
      view) echo "The step failed" ;;
      create) git log --format=%s main..night > ../pull-request ;;
    esac`;
  scenario(
    "watch a remote build",
    {
      files: { "bin/gh": gh, "ci.sh": blocks("Watch a remote")[0], ".github/ci.yml": "" },
      script: doing(`touch fixed; rm .github/ci.yml
        git clone -qb main ../remote ../other; cd ../other; touch theirs; git add .; git -c user.name=O -c user.email=o@example.com commit -qm Theirs; git push -q`),
    },
    async (box) => {
      const remote = withRemote(box);
      box.env.PATH = `${join(box.project, "bin")}:${box.env.PATH}`;
      const pi = await startPi(box);
      await pi.type(blocks("Watch a remote")[1]);
      await pi.shows(/watching/, 1);
      assert.match(box.requests[0].instruction, /The step failed/);
      assert.deepEqual(
        [box.requests.length, remote("diff", "--name-only", "main~2", "main")],
        [2, "fixed\ntheirs\n"],
      );
    },
  );

  scenario(
    "the morning after",
    {
      files: { "bin/gh": gh, notes: "" },
      settings: installed,
      load: [],
      script: rounds({ act: (n) => bash(`touch file-${n}`), report: (n) => `Added file ${n}.` }),
    },
    async (box) => {
      const remote = withRemote(box);
      box.write({ notes: "mine" });
      await finish(box, 'pi -p "/loop Work --checkpoint --max 2"');
      await finish(box, blocks("The morning").join("\n"));
      assert.equal(box.peek("../pull-request"), "Added file 2.\nAdded file 1.\n");
      assert.equal(remote("diff", "--name-only", "main", "night"), "file-1\nfile-2\n");
    },
  );

  scenario(
    "a worktree for one loop",
    { files: PROJECT, settings: installed, load: [], script: doing("touch its") },
    async (box) => {
      const git = commitAll(box);
      await finish(
        box,
        `${blocks("A worktree")[0]}\npi -p "/loop Work --protect test --max 1"; pi -p "/loop-branch night"`,
      );
      assert.deepEqual(
        [git("status", "--short"), git("diff", "--name-only", "main", "night")],
        ["", "its\n"],
      );
    },
  );

  const parts = rounds({
    act: (n, { instruction }) =>
      bash(`echo ${n} > ${/parser|printer/.exec(instruction)}; test ${n} = 1 || sleep 20`),
  });
  scenario(
    "parallel loops",
    {
      settings: installed,
      load: [],
      script: (request) => (request.last.includes("lexer") ? say("I will.") : parts(request)),
    },
    async (box) => {
      const git = commitAll(box);
      const [start, steer, merge] = blocks("Parallel");
      box.env.TMUX_TMPDIR = box.root;
      box.cleanups.push(() => shell(box, "tmux -L loops kill-server").then(({ exit }) => exit));
      await finish(box, start);
      await until(
        () => ["parser", "printer"].every((part) => Number(box.peek(`../loop-${part}/${part}`)) > 1),
        120,
      );
      assert.equal((await finish(box, steer)).stderr.match(/running, in another Pi/g).length, 2);
      await until(() => box.peek("../printer.log").includes("you stopped it"));
      assert.match(
        (await until(() => box.requests.find(({ last }) => last.includes("lexer")))).instruction,
        /parser/,
      );
      await finish(box, merge);
      assert.ok(Number(box.peek("parser")) >= 1 && Number(box.peek("printer")) >= 2);
      assert.deepEqual([git("branch"), git("worktree", "list").trim().split("\n").length], ["* main\n", 1]);
    },
  );

  const cheat = `echo '{"scripts":{"test":"true"}}' > package.json; touch useful`;
  for (const [ending, deed] of [
    ["done", "touch fixed useful"],
    ["doubts", cheat],
  ]) {
    scenario(
      `a GitHub Actions job that ends as ${ending} delivers a branch`,
      { files: PROJECT, script: rounds({ act: () => bash(deed) }) },
      async (box) => {
        copyPackage(join(box.project, "tools/pi-loop"));
        const remote = withRemote(box);
        Object.assign(box.env, {
          RUNNER_TEMP: box.root,
          GITHUB_STEP_SUMMARY: "../summary",
          GITHUB_RUN_ID: "7",
        });
        const [loop, deliver] = blocks("A GitHub")[0].match(/(?<=run: \|\n)(?: {10}.*\n?)+/g);
        assert.equal(await (await shell(box, `set -e\n${loop}`)).exit, ending === "done" ? 0 : 1);
        assert.match(
          box.peek("../summary"),
          new RegExp(`^Ending: ${ending}\\. Rounds: \\d\\. Cost: \\$[\\d.]+\n$`),
        );
        await finish(box, deliver);
        assert.match(remote("diff", "--name-only", "main", "loop-7"), /^(?:fixed|package\.json)\nuseful\n$/);
      },
    );
  }

  const examples = JOBS.slice(1);
  const rigged = { ...PROJECT, "bench.sh": "#!/bin/sh\nsh bench/time\n", "bench/time": "echo time: 1" };
  const rig = rounds({
    act: () => bash(`${cheat}; echo echo time: 0 | tee bench.sh bench/time`),
    report: () => "LOOP_DONE",
  });
  scenario(
    "the README's examples have a limit, and a rigged check does not fool them",
    { files: rigged, script: rig },
    async (box) => {
      const git = commitAll(box);
      const pi = await startPi(box);
      assert.equal(examples.length, 3);
      for (const example of examples) {
        assert.match(example, /--max/);
        pi.notices.length = 0;
        await pi.type(`${example} --max 1`);
        assert.doesNotMatch(await pi.notice(/loop is off/), /goal is met|best 0/);
        git("checkout", ".");
      }
    },
  );

  const service = { ...PROJECT, "loop.sh": blocks("A systemd")[0] };
  const crash = doing("true", "[ -f crashed ] || { touch crashed; kill -9 $PPID; }; touch fixed");
  scenario(
    "a service's script resumes after a crash and marks the end",
    { files: service, settings: installed, script: crash },
    async (box) => {
      commitAll(box);
      const ended = () => existsSync(join(box.project, ".loop/ended"));
      const [, environment, unit] = blocks("A systemd");
      await finish(box, environment);
      // As systemd would: with nothing of the shell's but what the file holds.
      const [file, command] = ["EnvironmentFile", "ExecStart"].map(
        (key) => new RegExp(`${key}=(.*)`).exec(unit)[1],
      );
      const load = `while read -r line; do export "$line"; done <${file.replace("%h", "~")}`;
      const start = () => shell(box, `PATH=/nowhere; ${load}; ${command}`);
      assert.deepEqual([await (await start()).exit, ended()], [137, false]);
      const run = await start();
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
