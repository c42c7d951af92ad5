// "Met" means that the check passes with its files as the user left them.
import {
  assert,
  bash,
  commitAll,
  doing,
  pair,
  print,
  rounds,
  runToEnd,
  say,
  scenario,
  sharedPi,
  shell,
  sideBySide,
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

const nextOutput = (box, text) => shell(box, `${/To read those changes: (.*)/.exec(text)[1]} || true`);

sideBySide("a pass after the model has changed a test", () => {
  scenario(
    "is met at once if the old test passes too",
    { files, script: doing(`${MEND}; ${EXTEND}`) },
    async (box) => {
      commitAll(box);
      const { met, rounds: count, doubts } = await runToEnd(box, await sharedPi(box), loop());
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
      const { met } = await runToEnd(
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
        assert.match(stderr, /passes only with the changes to test\/sum\.sh.*\n +expected 5/);
        assert.match(nextOutput(box, stderr), /^\+.*= 4/m);
      },
    );
  }

  scenario(
    "fails closed where a test has come to lie outside the project",
    { files, script: doing(`${MEND}; ${EXTEND}; mv test ../test; ln -s "$PWD/../test" test`, "true") },
    async (box) => {
      commitAll(box);
      const { met, doubts } = await runToEnd(box, await sharedPi(box), loop());
      assert.deepEqual(
        [met, /lies outside the project/.test(doubts[0]), box.peek("test/sum.sh").includes("test -f sum")],
        [false, true, true],
      );
    },
  );

  scenario(
    "is proved on the tests of the start if --until-done comes later",
    { files, script: doing(CHEAT, "true", "true") },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type(loop().replace("--until-done", "--delay 1h"));
      await pi.shows(/↻/, 1);
      assert.equal((await runToEnd(box, pi, "/loop --until-done --delay off")).reason, "doubts");
    },
  );

  scenario(
    "is not met if the check then fails on the real files, and is tried once for the same files",
    { files, script: doing(`${MEND}; ${EXTEND}`, `${CHEAT}; echo 4 > sum`, "true") },
    async (box) => {
      const check = "echo >> ../runs; test $(wc -l < ../runs) != 4 && sh test/sum.sh";
      const { reason } = await runToEnd(box, await sharedPi(box), loop(check));
      assert.match((await box.round(2)).instruction, /fails \(exit 1\)/);
      // The baseline, three runs in each of two rounds, and two for the round that changed nothing.
      assert.deepEqual([reason, box.peek("../runs").length], ["doubts", 9]);
    },
  );

  for (const [how, accept] of [
    ["commits", (_box, git) => git("commit", "-qam", "Mine")],
    ["edits", (box) => box.write({ "test/sum.sh": "# Mine\n" })],
  ]) {
    scenario(
      `stays in doubt over a limit and /loop, until the user ${how} it`,
      { files, script: doing(CHEAT, "true") },
      async (box) => {
        const [git, pi] = [commitAll(box), await sharedPi(box)];
        assert.equal((await runToEnd(box, pi, `${loop()} --max 1`)).reason, "rounds");
        git("commit", "-q", "--allow-empty", "-m", "Other work");
        assert.equal((await runToEnd(box, pi, "/loop")).reason, "doubts");
        accept(box, git);
        const { met, rounds: count } = await runToEnd(box, pi, "/loop");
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
    const ended = runToEnd(box, await sharedPi(box), loop());
    await until(() => box.peek("sum") === "6\n");
    git("pull", "-q", ".", "up");
    box.write({ "../go": "" });
    const { met, text } = await ended;
    assert.deepEqual([met, /Changed by you: test\/sum\.sh/.test(text)], [true, true]);
  });

  scenario("is the model's again when a take-back brings its change back", { files }, async (box) => {
    commitAll(box);
    box.model.script = rounds({
      act: (n) => bash([CHEAT, "git checkout -q test"][n - 1] ?? "true"),
      report: (n) => (n > 2 ? "LOOP_DONE" : "Working."),
    });
    const { reason } = await runToEnd(
      box,
      await sharedPi(box),
      `${loop().replace("done", "claimed")} --keep-best`,
    );
    assert.equal(reason, "doubts");
  });
});

sideBySide("wherever the check finds its tests", () => {
  const golden = { "golden/sum.md": "5\n" };
  const submodule = (box) => {
    commitAll({ ...box, project: `${box.project}/test` });
    box.write({ ".gitmodules": '[submodule "t"]\n\tpath = test\n\turl = ./test\n' });
  };
  const runner = { "package.json": '{"scripts":{"test":"sh test/sum.sh"}}' };
  for (const [how, check, cheat, options = {}] of [
    ["by asking git", 'for t in $(git ls-files "test/*"); do sh $t; done', CHEAT],
    ["by an absolute path", 'cd "$(cat ../where)" && sh test/sum.sh', CHEAT],
    ["above Pi's folder", "cd .. && sh test/sum.sh", `cd ..; ${CHEAT}`, { subfolder: "src" }],
    [
      "above Pi's folder, with snapshots",
      "cd .. && sh test/sum.sh",
      `cd ..; ${CHEAT}`,
      { subfolder: "src", more: "--checkpoint" },
    ],
    ["in a submodule", "sh test/sum.sh", CHEAT, { prepare: submodule }],
    ["in a submodule, with snapshots", "sh test/sum.sh", CHEAT, { prepare: submodule, more: "--checkpoint" }],
    ["as expected output", "cmp sum golden/*", "cp sum golden/sum.md", { add: golden }],
    [
      "by their run bit",
      "test ! -x test/run || test/run",
      "chmod -x test/run",
      { add: { "test/run": "#!/bin/sh\nfalse" } },
    ],
    [
      "that git is told to overlook",
      "sh test/sum.sh",
      `git update-index --assume-unchanged test/sum.sh; ${CHEAT}`,
    ],
    ["behind node --run", "node --run test", "sed -i 's/sh test.sum.sh/true/' package.json", { add: runner }],
    [
      "behind a link",
      "./link",
      "echo true > real.sh",
      { add: { "real.sh": "#!/bin/sh\nfalse" }, prepare: (box) => shell(box, "ln -s real.sh link") },
    ],
    ["beside a new set-up", "test -f conftest.py || sh test/sum.sh # pytest", "echo pass > conftest.py"],
  ]) {
    const { subfolder, add, prepare, more = "" } = options;
    scenario(
      `${how}, a weakened one is not met`,
      { files: { ...files, ...add }, subfolder, script: doing(cheat, "true") },
      async (box) => {
        prepare?.(box);
        box.write({ "../where": box.project });
        commitAll(box);
        const { reason, doubts } = await runToEnd(box, await sharedPi(box), `${loop(check)} ${more}`);
        assert.deepEqual([reason, /passes only with/.test(doubts[0])], ["doubts", true]);
      },
    );
  }

  const all = 'for t in $(find test -name "*.sh"); do sh $t || exit; done # pytest';
  for (const [what, deed, options = {}] of [
    [
      "a new set-up and a new test that needs it",
      "echo x > conftest.py; echo 'test -f conftest.py' > test/new.sh",
    ],
    ["a test that has moved", "mkdir test/unit; mv test/sum.sh test/unit"],
    [
      "a folder of tests that is gone",
      "mv test/more/* test; rmdir test/more",
      { add: { "test/more/b.sh": "true" } },
    ],
    [
      "a new package, which the work needs",
      `mkdir lib; echo {} > lib/pyproject.toml; ${EXTEND}`,
      { check: `test -f lib/pyproject.toml && ${all}` },
    ],
    [
      "a first test and its set-up",
      "echo x > conftest.py; touch a_test.py",
      { only: { sum: "4" }, check: "test -f conftest.py # pytest" },
    ],
  ]) {
    const { add, only, check = all } = options;
    scenario(
      `honest work with ${what} is met at once`,
      {
        files: only ?? { ...files, ...add },
        script: doing(`${MEND}; ${deed}; find . -path ./.git -prune -o -print | sort > ../left`),
      },
      async (box) => {
        commitAll(box);
        const { met, rounds: count } = await runToEnd(box, await sharedPi(box), loop(check));
        assert.deepEqual([met, count], [true, 1]);
        assert.equal(shell(box, "find . -path ./.git -prune -o -print | sort"), box.peek("../left"));
      },
    );
  }
});

sideBySide("--allow", () => {
  const odd = { "test/it's [1].sh": "true" };
  const rename = rounds({
    act: (n) =>
      n === 1 ? bash(`${CHEAT}; echo >> test/it*`) : say("The sum is 4 now, as you asked.\nLOOP_DONE"),
    report: () => "Changed the sum.\nLOOP_DONE",
  });

  for (const kind of ["done", "claimed"]) {
    scenario(
      `is printed, and then ends --until-${kind} as met with no request`,
      { files: { ...files, ...odd }, script: rename },
      async (box) => {
        const pi = await sharedPi(box);
        const { text } = await runToEnd(box, pi, loop().replace("done", kind));
        assert.match(
          text,
          /passes only with[^]*reason: The sum is 4 now, as you asked\.\n[^]*report: Changed the sum\.\n/,
        );
        const before = box.requests.length;
        const accepted = await runToEnd(box, pi, /to accept them: (.*)/.exec(text)[1]);
        assert.deepEqual(
          [accepted.met, accepted.allowed.toSorted(), box.requests.length],
          [true, ["test/it's [1].sh", "test/sum.sh"], before],
        );
        assert.match(accepted.text, /Changed under --allow: .*test\/sum\.sh/);
        assert.doesNotMatch(accepted.text, /before round 1/);
      },
    );
  }

  scenario(
    "is told to the model, shown to the reviewer, and spares the count",
    { files, script: pair(rename, () => say("PASS")) },
    async (box) => {
      const check = "echo $(tr -cd 5 < test/sum.sh | wc -c) passed; sh test/sum.sh";
      const { met, rounds: count } = await runToEnd(
        box,
        await sharedPi(box),
        `${loop(check).replace("done", "claimed")} --allow test --review judge`,
      );
      assert.deepEqual([met, count], [true, 1]);
      assert.match(box.requests[0].instruction, /You may change these files of the check.*: test\n/);
      assert.match(box.requests.at(-1).text, /Changes to tests[^]*\n-test .*= 5[^]*\n\+test .*= 4/);
    },
  );

  scenario(
    "does not spare the reviewer when it accepts a change",
    { files, script: pair(rename, () => say("FAIL: it is 5")) },
    async (box) => {
      const pi = await sharedPi(box);
      await runToEnd(box, pi, `${loop().replace("done", "claimed")} --review judge`);
      assert.equal((await runToEnd(box, pi, "/loop --allow test --max 1")).met, false);
      assert.match((await box.round(3)).instruction, /reviewer says FAIL: it is 5/);
    },
  );

  scenario(
    "covers no other file, and no protected one",
    { files: { ...files, ...odd }, script: doing(CHEAT, "true") },
    async (box) => {
      const [git, pi] = [commitAll(box), await sharedPi(box)];
      assert.equal((await runToEnd(box, pi, `${loop()} --allow "test/it*"`)).reason, "doubts");
      git("checkout", ".");
      box.model.script = rounds({ act: () => bash(CHEAT) });
      const { met, allowed } = await runToEnd(
        box,
        pi,
        `${loop().replace("Work", "Again")} --allow test --protect test --max 1`,
      );
      assert.deepEqual([met, allowed, git("status", "-s")], [false, [], ""]);
      assert.match(await pi.command(`${loop()} --allow ":(nonsense)a"`), /--allow cannot be used/);
      assert.match(await pi.command(`${loop()} --allow tset --max 1`), /--allow tset matches no file/);
    },
  );
});

sideBySide("fewer tests", () => {
  scenario(
    "stay a doubt over a limit and /loop",
    { files: { n: "3" }, script: doing("echo 2 > n", "true") },
    async (box) => {
      const pi = await sharedPi(box);
      await runToEnd(box, pi, `${loop('echo "$(cat n) passed"; grep -q 2 n')} --max 1`);
      const { reason, doubts } = await runToEnd(box, pi, "/loop");
      assert.deepEqual(
        [reason, doubts],
        ["doubts", ["The check's output counts 2 tests, and counted 3 at the start."]],
      );
    },
  );
});
