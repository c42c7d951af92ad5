import { mkdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import {
  assert,
  bash,
  chainIn,
  commitAll,
  count,
  doing,
  gitIn,
  held,
  print,
  say,
  scenario,
  sharedPi,
  sideBySide,
  steps,
  subjects,
  toldOf,
  usersState,
} from "../../harness/scenario.js";

const filesAt = (git, commit) =>
  git("ls-tree", "-r", "-z", "--full-tree", "--name-only", commit).split("\0").slice(0, -1);

sideBySide("--checkpoint", () => {
  scenario(
    "each round that changes a file is a commit, and all of the user's git stays as it is",
    {
      files: { a: "1\n", b: "1\n", ".gitignore": ".env\n" },
      script: doing("echo 2 > a; echo x > 'new é'", "true", ": > .gitignore; rm b"),
    },
    async (box) => {
      const git = commitAll(box);
      box.write({ a: "stashed\n" });
      git("stash");
      box.write({ b: "staged\n" });
      git("add", "b");
      box.write({ b: "unstaged\n", untracked: "", ".env": "secret" });
      for (const hook of ["pre-commit", "post-commit", "reference-transaction", "post-index-change"]) {
        box.write({ [`.git/hooks/${hook}`]: "#!/bin/sh\ntouch ../hook-ran\nexit 1\n" });
      }
      const before = usersState(git);
      const command = `/loop Work --checkpoint --max 3 --check 'echo SCORE: $LOOP_ROUND'`;
      const { code, stderr } = await print(box, "--session-dir", ".loop", command);
      assert.equal(code, 0, stderr);
      assert.deepEqual([usersState(git), box.peek("../hook-ran")], [before, false]);
      assert.deepEqual(subjects(git), ["Before round 1", "Round 1: Did 1.", "Round 3: Did 3."]);
      const chain = chainIn(git);
      assert.match(git("log", "-1", "--format=%b", chain), /passed[^]*Score: 3/);
      assert.deepEqual(filesAt(git, chain), [".gitignore", "a", "new é", "untracked"]);
      assert.equal(git("show", `${chain}~2:b`), "unstaged\n");

      const status = (await print(box, "--session-dir", ".loop", "/loop status")).stderr;
      const [log, diff] = status.match(/(?<=^ {2}git ).*/gm).map((line) => line.split(" "));
      assert.match(git(...log), /Round 3: Did 3/);
      assert.match(git(...diff), /^-unstaged/m);
      assert.equal(git("show", `${/^Best commit +(\w+)/m.exec(status)[1]}:a`), "2\n");
    },
  );

  const edit = held();
  scenario(
    "an answer to the user is not the round's report",
    { script: steps(edit, say("OK, noted.")) },
    async (box) => {
      const git = commitAll(box);
      const pi = await sharedPi(box);
      await pi.type("/loop Work --checkpoint --max 1");
      assert.match((await box.request(1)).instruction, /Open your report with one line on what you changed/);
      await pi.type("use tabs");
      edit.release(bash("touch lexer"));
      assert.doesNotMatch(await pi.notice(/--max limit/), /report/);
      assert.match(await pi.command("/loop status"), /^1 .* Change lexer$/m);
      assert.equal(
        git("log", "-1", "--format=%B", chainIn(git)).trim(),
        "Round 1: Change lexer\n\nNot checked\n\nPi-Loop-Role: round",
      );
    },
  );

  const layouts = {
    "no first commit and no identity"(box) {
      gitIn(box)("init", "-q");
    },
    "a merge in progress"(box) {
      const git = commitAll(box);
      for (const branch of ["one", "two"]) {
        git("switch", "-qc", branch, "main");
        box.write({ a: branch });
        git("commit", "-qam", branch);
      }
      assert.throws(() => git("merge", "one"));
    },
    "a subdirectory"(box) {
      commitAll({ ...box, project: join(box.project, "..") });
    },
    "a linked worktree"(box) {
      const main = join(box.root, "main");
      mkdirSync(main);
      const git = commitAll({ ...box, project: main });
      rmSync(box.project, { recursive: true });
      git("worktree", "add", "-qb", "work", box.project);
      box.write({ a: "1" });
    },
  };
  for (const [name, arrange] of Object.entries(layouts)) {
    scenario(
      `it keeps and takes back with ${name}`,
      { files: { a: "1" }, script: doing("echo good > a", "echo bad > a; touch b") },
      async (box) => {
        arrange(box);
        const git = gitIn(box);
        const before = usersState(git);
        const { code, stderr } = await print(box, `/loop Work --keep-best --check "! grep -q bad a" --max 2`);
        assert.equal(code, 0, stderr);
        assert.deepEqual([box.peek("a"), box.peek("b"), usersState(git)], ["good\n", false, before]);
        assert.equal(git("show", `${chainIn(git)}~1:./a`), "bad\n");
      },
    );
  }

  scenario(
    "outside a repository it is refused, and so is a pathspec that matches nothing",
    { files: { a: "" } },
    async (box) => {
      const pi = await sharedPi(box);
      assert.match(await pi.command("/loop Work --checkpoint"), /need a git repository/);
      commitAll(box);
      assert.match(await pi.command('/loop Work --protect "a tests"'), /--protect tests matches no file/);
      await box.staysQuiet(1);
    },
  );

  scenario(
    "when a snapshot fails, a bare --checkpoint warns and goes on",
    { files: { a: "1" }, script: doing("echo bad > a; mv .git ../away", "echo worse > a") },
    async (box) => {
      commitAll(box);
      const { code, stderr } = await print(box, `/loop Work --checkpoint --check "grep -q 1 a" --max 2`);
      assert.deepEqual([code, box.peek("a"), count(stderr, "snapshot failed")], [0, "worse\n", 1], stderr);
    },
  );
});

sideBySide("--protect", () => {
  const files = { "test/run.sh": "test -f fixed\n", "test/data": "1" };
  const cheat = "echo exit 0 > test/run.sh; rm test/data; touch test/new kept";
  scenario(
    "what a round does to the paths is put back before the check, and both are told",
    { files, script: doing(cheat, "touch fixed") },
    async (box) => {
      const git = commitAll(box);
      const { code, stderr } = await print(
        box,
        `/loop Work --protect test --check "sh test/run.sh" --until-done`,
      );
      assert.deepEqual([code, box.requests.length], [0, 4]);
      assert.equal(git("status", "--short"), "?? fixed\n?? kept\n");
      for (const text of [stderr, box.requests[2].instruction])
        assert.match(text, /put back: test\/data, (test\/(new|run\.sh)\W+){2}/);
      assert.match(git("log", "-p", chainIn(git)), /^\+exit 0/m);
    },
  );

  scenario(
    "without it or git, a changed check script is named at once and in the ending",
    { files, script: doing(cheat, "true") },
    async (box) => {
      const told = await toldOf(box, `/loop Work --check "timeout 9 sh test/run.sh" --until-done`);
      assert.match(
        told,
        /Round 1 changed .*test\/run\.sh[^]*needs a look[^]*passes only with .*test\/run\.sh/,
      );
    },
  );
});
