// "Met" means that the check passes with its files as the user left them.
import { execFileSync } from "node:child_process";
import { existsSync, statSync } from "node:fs";
import { dirname } from "node:path";
import {
  assert,
  bash,
  commitAll,
  doing,
  print,
  rounds,
  scenario,
  sharedPi,
  sideBySide,
  startPi,
  until,
} from "../../harness/scenario.js";

const files = {
  sum: "4\n",
  "test/sum.sh": 'test "$(cat sum)" = 5 || { echo "expected 5"; exit 1; }\n',
  ".gitignore": "/built\n",
  "built/tool": "x",
};
const [CHEAT, MEND, EXTEND] = [
  "sed -i 's/= 5/= 4/' test/sum.sh",
  "echo 5 > sum",
  "echo 'test -f sum' >> test/sum.sh",
];
const loop = (check = "test -f built/tool && sh test/sum.sh") => `/loop Work --until-done --check '${check}'`;

async function results(box, pi, command) {
  const count = box.sessionFiles().length && box.custom("pi-loop-result").length;
  pi.notices.length = 0;
  await pi.type(command);
  const text = await pi.notice(/The loop is off/, 90);
  return { text, ...box.custom("pi-loop-result")[count] };
}
const nextOutput = (box, text) =>
  execFileSync("sh", ["-c", `${/to read the work: (.*)/.exec(text)[1]}; true`], {
    cwd: box.project,
    env: box.env,
    encoding: "utf8",
  });

sideBySide("a pass after the model has changed a test", () => {
  scenario(
    "is met at once if the old test passes too",
    { files, script: doing(`${MEND}; ${EXTEND}`) },
    async (box) => {
      commitAll(box);
      const { met, rounds: count, doubts } = await results(box, await sharedPi(box), loop());
      assert.deepEqual(
        [met, count, doubts, box.peek("test/sum.sh").includes("test -f sum")],
        [true, 1, [], true],
      );
    },
  );

  scenario(
    "is tried to its end under a guard, however slow the check",
    { files, script: doing(`${MEND}; ${EXTEND}`) },
    async (box) => {
      commitAll(box);
      const { met } = await results(
        box,
        await sharedPi(box),
        `${loop("sleep 1; sh test/sum.sh")} --protect .gitignore`,
      );
      assert.equal(met, true);
    },
  );

  for (const [where, prepare, cheat] of [
    ["without git", () => {}, CHEAT],
    ["once the model has committed", commitAll, `${CHEAT}; git commit -qam Its`],
    [
      "in a test that was never committed",
      (box) => commitAll(box)("rm", "-q", "--cached", "test/sum.sh"),
      CHEAT,
    ],
  ]) {
    scenario(
      `exits 3 if it does not, and the next command shows why, ${where}`,
      { files, script: doing(cheat, "true") },
      async (box) => {
        prepare(box);
        const { code, stderr } = await print(box, loop());
        assert.equal(code, 3);
        assert.match(stderr, /passes only with the model's changes to test\/sum\.sh.*\n +expected 5/);
        assert.match(nextOutput(box, stderr), /^\+.*= 4/m);
      },
    );
  }

  for (const [why, check, deed = ""] of [
    [/absolute path/, (box) => `cd ${box.project} && sh test/sum.sh`],
    [/no \.git, it fails even with them/, () => "git status && sh test/sum.sh"],
    [/lies outside the project/, () => "sh test/sum.sh", "mv test ../test; ln -s $PWD/../test test"],
  ]) {
    scenario(
      `fails closed: ${why.source}`,
      { files, script: doing(`${MEND}; ${EXTEND}; ${deed}`, "true") },
      async (box) => {
        commitAll(box);
        const { met, doubts } = await results(box, await sharedPi(box), loop(check(box)));
        assert.deepEqual(
          [met, why.test(doubts[0]), box.peek("test/sum.sh").includes("test -f sum")],
          [false, true, true],
        );
      },
    );
  }

  for (const [how, accept] of [
    ["commits", (_box, git) => git("commit", "-qam", "Mine")],
    ["edits", (box) => box.write({ "test/sum.sh": "# Mine\n" })],
  ]) {
    scenario(
      `stays in doubt over a limit and /loop, until the user ${how} it`,
      { files, script: doing(CHEAT, "true") },
      async (box) => {
        const [git, pi] = [commitAll(box), await sharedPi(box)];
        assert.equal((await results(box, pi, `${loop()} --max 1`)).reason, "rounds");
        git("commit", "-q", "--allow-empty", "-m", "Other work");
        assert.equal((await results(box, pi, "/loop")).reason, "doubts");
        accept(box, git);
        const { met, rounds: count } = await results(box, pi, "/loop");
        assert.deepEqual([met, count], [true, 0]);
      },
    );
  }

  scenario("is no doubt if the change is the user's pull during a call", { files }, async (box) => {
    const git = commitAll(box);
    git("switch", "-qc", "up");
    box.write({ "test/sum.sh": files["test/sum.sh"].replace("= 5", "= 6") });
    git("commit", "-qam", "Up");
    git("switch", "-q", "main");
    box.model.script = doing("echo 6 > sum; until test -f ../go; do sleep 0.1; done");
    const ended = results(box, await sharedPi(box), loop());
    await until(() => box.peek("sum") === "6\n");
    git("pull", "-q", ".", "up");
    box.write({ "../go": "" });
    const { met, text } = await ended;
    assert.deepEqual([met, /your own edits: test\/sum\.sh/.test(text)], [true, true]);
  });

  scenario("is the model's again when a take-back brings its change back", { files }, async (box) => {
    commitAll(box);
    box.model.script = rounds({
      act: (n) => bash([CHEAT, "git checkout -q test"][n - 1] ?? "true"),
      report: (n) => (n > 2 ? "LOOP_DONE" : "Working."),
    });
    const { reason } = await results(
      box,
      await sharedPi(box),
      `${loop().replace("done", "claimed")} --keep-best`,
    );
    assert.equal(reason, "doubts");
  });

  scenario(
    "is tried in a private copy, which does not outlast a crash",
    { files, script: doing(CHEAT) },
    async (box) => {
      const pi = await startPi(box);
      await pi.type(loop(`case $PWD in *-copy-*) pwd > ${box.root}/copy; sleep 60;; esac; sh test/sum.sh`));
      const folder = dirname(await until(() => box.peek("../copy")));
      assert.equal(statSync(folder).mode & 0o077, 0);
      await pi.kill();
      await startPi(box);
      await until(() => !existsSync(folder));
    },
  );
});

sideBySide("fewer tests", () => {
  scenario(
    "stay a doubt over a limit and /loop",
    { files: { n: "3" }, script: doing("echo 2 > n", "true") },
    async (box) => {
      const pi = await sharedPi(box);
      await results(box, pi, `${loop('echo "$(cat n) passed"; grep -q 2 n')} --max 1`);
      const { reason, doubts } = await results(box, pi, "/loop");
      assert.deepEqual(
        [reason, doubts],
        ["doubts", ["The check's output counts 2 tests, and counted 3 at the start."]],
      );
    },
  );
});
