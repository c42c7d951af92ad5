import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { PROJECT } from "../../harness/sandbox.js";
import {
  assert,
  bash,
  commitAll,
  doing,
  gitIn,
  paste,
  print,
  rounds,
  scenario,
  sideBySide,
  sharedPi,
  until,
  usersState,
} from "../../harness/scenario.js";
import { startTerminal } from "../../harness/terminal.js";

const files = { ms: "100\n", "test/run.sh": "true\n", old: "1\n2\n", ".gitattributes": "*.txt text\n" };
const FASTER = `/loop Work --keep-best --protect test --minimize time --check 'echo time: $(cat ms)'`;

sideBySide("/loop-branch", () => {
  const ideas = [
    "echo 90 > ms; printf 'a\\r\\n' > new.txt; echo x > PROGRESS.md",
    "echo 95 > ms; touch bad; git add bad; git commit -qm 'By the model'",
    "echo 80 > ms; echo cheat > test/run.sh",
    "echo 85 > ms",
    "echo 70 > ms; rm old",
  ];
  const script = rounds({
    act: (n) => bash(ideas[n - 1]),
    report: (n) => `## Summary\nTried idea ${n}.\n\nMore on ${n}.`,
  });
  scenario(
    "makes one commit of each kept round, which a clean clone merges",
    { files, script },
    async (box) => {
      const git = commitAll(box);
      git("clone", "-q", ".", "../clone");
      const start = git("rev-parse", "HEAD").trim();
      box.write({ "notes.txt": "mine" });
      await print(box, `${FASTER} --max 5`);
      const before = [usersState(git), git("status", "--short")];
      const { code, stderr } = await print(box, "--continue", "/loop-branch night");
      assert.equal(code, 0, stderr);
      assert.doesNotMatch(stderr, /uncommitted|reset -q night/);
      assert.match(stderr, /made 1 commit during rounds.*repeats that work/);
      assert.match(stderr, /differ from the branch in: PROGRESS\.md, notes\.txt\n/);
      assert.equal(
        git("log", "--format=%an: %s", `${start}..night`),
        "Test: Tried idea 5.\nTest: Tried idea 3.\nTest: Tried idea 1.\n",
      );
      assert.match(git("log", "-1", "--format=%b", "night"), /More on 5\.[^]*Check: passed[^]*Score: 70/);
      assert.equal(git("diff", "--name-status", start, "night"), "M\tms\nA\tnew.txt\nD\told\n");
      assert.equal(git("show", "night:new.txt"), "a\n");
      assert.deepEqual([usersState(git).replace(/.*night\n/, ""), git("status", "--short")], before);
      gitIn(box, join(box.root, "clone"))("pull", "-q", "--ff-only", "origin", "night");
      assert.equal(box.peek("../clone/ms"), "70\n");

      const status = await print(box, "--continue", "/loop status");
      assert.match(status.stderr, /^5 .* kept [^]*^Round 5 deleted old$/m);
      paste(box, "To switch to the branch", stderr);
      assert.equal(git("status", "-sb"), "## night\n?? PROGRESS.md\n?? notes.txt\n");
    },
  );

  scenario(
    "extends its own branch while the loop runs, and moves no other",
    { files, script: doing("echo 90 > ms", "echo more >> old") },
    async (box) => {
      const git = commitAll(box);
      const pi = await sharedPi(box);
      assert.match(await pi.command("/loop-branch night"), /no checkpoints.*--checkpoint/);
      box.write({ old: "uncommitted\n" });
      await pi.type("/loop Work --checkpoint --delay 1h");
      await pi.shows(/↻/, 1);
      assert.match(await pi.command("/loop-branch night"), /has 1 commit/);
      const first = git("rev-parse", "night");
      await pi.type("/loop");
      await pi.shows(/↻/, 2);
      const extended = await pi.command("/loop-branch night");
      assert.match(extended, /1 more commit[^]*uncommitted work.*: old/);
      assert.doesNotMatch(extended, /To undo/);
      assert.equal(git("rev-parse", "night~"), first);
      assert.match(await pi.command("/loop-branch night"), /has every kept round/);

      git("branch", "theirs", git("commit-tree", "-p", "night", "-m", "Mine", "night^{tree}").trim());
      git("worktree", "add", "-q", "../review", "night");
      const before = usersState(git);
      for (const [name, refusal] of [
        ["main", /checked out/],
        ["night", /checked out/],
        ["theirs", /other commits/],
        ["a..b", /not a valid/],
        ["-f", /not a valid/],
      ]) {
        assert.match(await pi.command(`/loop-branch ${name}`), refusal);
      }
      assert.equal(usersState(git), before);
    },
  );

  scenario(
    "works before the first commit, with no identity and no name",
    { script: doing("touch a") },
    async (box) => {
      const git = gitIn(box);
      git("init", "-q");
      git("config", "user.useConfigOnly", "true");
      await print(box, "/loop Work --checkpoint --max 1");
      const { stderr } = await print(box, "--continue", "/loop-branch");
      assert.equal(git("log", "--format=%an: %s", /branch (\S+) has/.exec(stderr)[1]), "pi-loop: Change a\n");
    },
  );

  scenario(
    "at 80×24 the ending fits, and the printed commands undo and take the work, and no more",
    { files, script: doing("mkdir ../new; touch ../new/a 'b c'; rm old", "echo 1 > ms") },
    async (box) => {
      const git = commitAll({ ...box, project: box.root });
      box.write({ "../.git/info/exclude": "/agent\n/tmux\n", "test/run.sh": "mine\n" });
      git("rm", "-rq", "--cached", "agent");
      git("commit", "-qm", "Leave out Pi's folder");
      const terminal = await startTerminal(box, { rows: 24 });
      await terminal.type(`/loop Work --checkpoint --max 2 --check "echo SCORE: 1"`);
      const [ending] = /The loop is off[^]*Next, .*/.exec(
        await terminal.shows(/--max limit[^]*\$0\.40[^]*Changed: [^]*\/loop-branch/),
      );
      assert.ok(ending.split("\n").length <= 14, ending);
      await terminal.type("/loop status");
      await terminal.shows(/Interventions[^]*is off: the --max limit was reached\. 2 rounds, \$0\.40/);
      await terminal.type("/loop-branch");
      const screen = await terminal.shows(/apply -R/);
      paste(box, "To undo", screen);
      assert.equal(git("status", "-z"), ` M ${PROJECT}/test/run.sh\0`);
      const name = /branch (\S+) has/.exec(screen)[1];
      await terminal.type("/loop-branch");
      await terminal.shows(new RegExp(`every kept round[^]*git merge [^]*refs/heads/${name}\\n`));
      git("restore", "--source", name, "--", ".", `:!${PROJECT}/test`);
      paste(box, "To bring the work into your branch \\(", screen);
      assert.deepEqual(
        [git("status", "-z"), git("rev-parse", "HEAD")],
        [` M ${PROJECT}/test/run.sh\0`, git("rev-parse", name)],
      );
    },
  );
});

sideBySide("the branch is the files", () => {
  const night = async (pi, command = "/loop Work --checkpoint --max 1") => {
    pi.notices.length = 0;
    await pi.type(command);
    await pi.notice(/loop is off/);
  };
  const changed = (git) => git("diff", "--name-only", "main", "night");

  scenario(
    "without what it ignores, unless a round has added that",
    { files, script: doing("touch .env a.log; printf '.env\\n*.log\\n' > .gitignore; git add -f a.log") },
    async (box) => {
      const git = commitAll(box);
      git("config", "commit.gpgSign", "true");
      const pi = await sharedPi(box);
      await night(pi);
      await pi.command("/loop-branch first");
      assert.equal(git("diff", "--name-only", "main", "first"), ".gitignore\na.log\n");
      git("stash", "-u");
      assert.match(
        await pi.command("/loop-branch night"),
        /git ignores them: \.env[^]*unsigned[^]*git merge .*night/,
      );
      assert.equal(changed(git), ".gitignore\n");
    },
  );

  scenario(
    "without discarded work, and on top of the user's commits",
    { files, script: doing("touch first", "echo 2 > ms", "touch third") },
    async (box) => {
      const git = commitAll(box);
      const pi = await sharedPi(box);
      await night(pi);
      git("clean", "-fq");
      await night(pi);
      box.write({ mine: "" });
      git("add", ".");
      git("commit", "-qm", "Mine");
      await night(pi);
      assert.doesNotMatch(await pi.command("/loop-branch night"), /differ|during rounds/);
      assert.deepEqual([changed(git), git("rev-parse", "night~")], ["third\n", git("rev-parse", "main")]);
    },
  );

  const lock = "for ref in .git/refs/pi-loop/*; do touch $ref.lock; done";
  const unlock = "rm .git/refs/pi-loop/*.lock";
  scenario(
    "with rounds whose snapshot failed, and a file moved in",
    { files: { ...files, "../outside": "1" }, script: doing("mv ../outside .", `touch second; ${lock}`) },
    async (box) => {
      const git = commitAll(box);
      await print(box, "/loop Work --checkpoint --max 2");
      execFileSync("sh", ["-c", unlock], { cwd: box.project });
      await print(box, "/loop-branch night");
      assert.equal(changed(git), "outside\nsecond\n");
    },
  );

  scenario(
    "and a stop does not wait for it, even in the terminal UI",
    { files, script: doing("touch a.slow") },
    async (box) => {
      const git = commitAll(box);
      box.write({ ".git/info/attributes": "*.slow filter=slow\n" });
      git("config", "filter.slow.clean", "touch ../began; until test -f ../go; do sleep 0.1; done; cat");
      const terminal = await startTerminal(box);
      await terminal.type("/loop Work --checkpoint --delay 1h");
      await terminal.shows(/∞ loop ↻/);
      await terminal.type("/loop-branch night");
      await until(() => box.peek("../began") === "");
      await terminal.type("/loop-off");
      await terminal.shows(/you stopped it/).finally(() => box.write({ "../go": "" }));
      await terminal.shows(/night has 1 commit/);
    },
  );
});
