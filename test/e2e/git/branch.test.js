import { join } from "node:path";
import {
  assert,
  bash,
  bringBack,
  commitAll,
  doing,
  gitIn,
  print,
  rounds,
  scenario,
  sideBySide,
  startPi,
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
      assert.doesNotMatch(stderr, /uncommitted/);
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
    },
  );

  scenario(
    "extends its own branch while the loop runs, and moves no other",
    { files, script: doing("echo 90 > ms", "echo more >> old") },
    async (box) => {
      const git = commitAll(box);
      const pi = await startPi(box);
      assert.match(await pi.command("/loop-branch night"), /no checkpoints.*--checkpoint/);
      box.write({ old: "uncommitted\n" });
      await pi.type("/loop Work --checkpoint --delay 1h");
      await pi.shows(/#1 ↻/);
      assert.match(await pi.command("/loop-branch night"), /has 1 commit/);
      const first = git("rev-parse", "night");
      await pi.type("/loop");
      await pi.shows(/#2 ↻/);
      assert.match(await pi.command("/loop-branch night"), /1 more commit[^]*uncommitted work.*: old/);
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
      await print(box, "/loop Work --checkpoint --max 1");
      const { stderr } = await print(box, "--continue", "/loop-branch");
      assert.equal(git("log", "--format=%an: %s", /branch (\S+) has/.exec(stderr)[1]), "pi-loop: Change a\n");
    },
  );

  scenario(
    "the commands, copied off an 80-column screen, bring back the files of the start, with a warning",
    { files, script: doing("mkdir ../new; touch ../new/a 'b c'; rm old; echo 1 > ms") },
    async (box) => {
      const git = commitAll({ ...box, project: box.root });
      const terminal = await startTerminal(box);
      await terminal.type("/loop Work --checkpoint --max 1");
      bringBack(box, "at the start", await terminal.shows(/git restore.*\)/));
      assert.equal(git("status", "--short", "--", ":!agent"), "");
    },
  );
});
