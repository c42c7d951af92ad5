// What a take-back cannot cover, and what happens when git fails.
import { execFileSync } from "node:child_process";
import { chmodSync, readFileSync, rmSync, statSync, truncateSync } from "node:fs";
import { join } from "node:path";
import { PI, ROOT } from "../../harness/sandbox.js";
import {
  assert,
  attention,
  bash,
  chainIn,
  commitAll,
  count,
  doing,
  gitIn,
  HANG,
  LISTENER,
  print,
  rounds,
  rows,
  say,
  scenario,
  sharedPi,
  sideBySide,
  startCommand,
  startPrint,
  steps,
  toldOf,
} from "../../harness/scenario.js";

const files = { ms: "100\n", "test/run.sh": "test -f fixed\n", ".gitignore": ".env\n/data\n" };
const FASTER = `/loop Work --keep-best --minimize time --check 'echo time: $(cat ms)' --max 1`;
const GUARDED = `/loop Work --protect test --check "sh test/run.sh" --until-done`;
const [WORSE, GUT] = ["echo 200 > ms", "echo true > test/run.sh"];
const LOCK = "for ref in .git/refs/pi-loop/*; do touch $ref.lock; done";
const chained = (git) => git("log", "--format=", "--name-only", chainIn(git));
const unlock = (box, git) => rmSync(join(box.project, ".git", `${chainIn(git)}.lock`));

function addSubmodule(box) {
  box.write({ "../lib/code": "1\n" });
  commitAll({ ...box, project: join(box.root, "lib") });
  const git = commitAll(box);
  git("-c", "protocol.file.allow=always", "submodule", "add", "-q", "../lib");
  return git;
}

sideBySide("only the round's own", () => {
  scenario(
    "an ignored file that the round moved stays, and is named twice",
    {
      files: { ...files, ".env": "key", "data/rows": "rows" },
      script: doing(`${WORSE}; mv .env .env.bak; mv data dataset`),
    },
    async (box) => {
      const git = commitAll(box);
      const told = await toldOf(box, FASTER);
      assert.deepEqual(["ms", ".env.bak", "dataset/rows"].map(box.peek), ["100\n", "key", "rows"]);
      assert.equal(told.match(/do not cover \.env\.bak.*: it was moved/g).length, 2, told);
      assert.doesNotMatch(chained(git), /\.env|dataset/);
    },
  );

  scenario(
    "an ignored file moved over a tracked one is moved aside",
    { files: { ...files, ".env": "200" }, script: doing("mv .env ms") },
    async (box) => {
      commitAll(box);
      const told = await toldOf(box, FASTER);
      assert.deepEqual(["ms", "ms.kept"].map(box.peek), ["100\n", "200"]);
      assert.match(told, /ms\.kept: it stood in the place of ms/);
    },
  );

  scenario(
    "a new protected file that the round ignores is gone before the check",
    { files, script: doing("touch test/conftest.py; echo conftest.py >> .gitignore") },
    async (box) => {
      commitAll(box);
      const { code } = await print(
        box,
        `/loop Work --protect test --check "test -f test/conftest.py" --until-done --max 1`,
      );
      assert.deepEqual([code, box.peek("test/conftest.py")], [3, false]);
    },
  );

  scenario(
    "inherited pathspec settings and git gc in the check change nothing",
    { files, script: doing(WORSE) },
    async (box) => {
      const git = commitAll(box);
      box.env.GIT_LITERAL_PATHSPECS = "1";
      await print(box, FASTER.replace("echo time", "git gc -q --prune=now; echo time"));
      assert.deepEqual([box.peek("ms"), git("show", `${chainIn(git)}~1:ms`)], ["100\n", "200\n"]);
    },
  );

  scenario(
    "Pi's folder never enters the chain of a repository around it",
    { files, script: doing(WORSE) },
    async (box) => {
      box.write({ "../agent/auth.json": "{}" });
      const git = commitAll({ ...box, project: box.root });
      await toldOf(box, FASTER);
      assert.deepEqual([box.peek("ms"), box.peek("../agent/auth.json")], ["100\n", "{}"]);
      assert.doesNotMatch(chained(git), /agent\//);
    },
  );
});

sideBySide("what it cannot cover", () => {
  scenario(
    "a change in a submodule is named, and protecting one is refused",
    { files, script: doing("echo 2 > lib/code") },
    async (box) => {
      addSubmodule(box);
      const refused = await print(box, "/loop Work --protect lib");
      assert.deepEqual([refused.code, /cannot guard lib/.test(refused.stderr)], [2, true]);
      const { stderr } = await print(box, FASTER);
      assert.equal(count(stderr, "do not cover lib/: it is in a submodule"), 2, stderr);
      assert.deepEqual(
        rows(box).map(({ files: changed, fate }) => [changed, fate]),
        [[1, undefined]],
      );
      assert.doesNotMatch(stderr, /taken back/);
    },
  );

  scenario(
    "a large untracked file is left out, named, and never deleted",
    { files, script: doing(`${WORSE}; truncate -s 60M new.bin`) },
    async (box) => {
      const git = commitAll(box);
      box.write({ "old.bin": "" });
      truncateSync(join(box.project, "old.bin"), 51e6);
      const told = await toldOf(box, FASTER.replace("echo time", "echo >> old.bin; echo time"));
      assert.deepEqual([box.peek("ms"), statSync(join(box.project, "new.bin")).size > 6e7], ["100\n", true]);
      assert.equal(told.match(/\.bin(?=.*over 50 MB)/g).length, 4, told);
      assert.doesNotMatch(chained(git), /\.bin/);
    },
  );

  scenario(
    "beside an unreadable file, the other paths stay guarded",
    { files, script: doing(GUT) },
    async (box) => {
      commitAll(box);
      box.write({ secret: "x" });
      chmodSync(join(box.project, "secret"), 0);
      // Root reads everything, unless it gives that up.
      const drop =
        process.getuid() === 0 ? ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"] : [];
      const [command, ...args] = [...drop, PI, "-p", ...box.load, `${GUARDED} --max 1`];
      const run = await startCommand(box, args, { command });
      assert.deepEqual([await run.exit, count(run.stderr, "secret: it cannot be read")], [3, 2], run.stderr);
    },
  );
});

sideBySide("closed on failure", () => {
  scenario(
    "headless, a guard that keeps failing exits 1, and a resume puts back",
    { files, script: doing(`${GUT}; ${LOCK}`) },
    async (box) => {
      const git = commitAll(box);
      const { code, stderr } = await print(box, `${GUARDED} --max 1`);
      assert.deepEqual(
        [code, box.custom("pi-loop-result")[0].reason, box.state().phase],
        [1, "guard", "running"],
      );
      assert.doesNotMatch(stderr, /goal is met|put back/);
      unlock(box, git);
      assert.equal((await print(box, "--continue", "/loop")).code, 3);
      assert.equal(box.peek("test/run.sh"), files["test/run.sh"]);
    },
  );

  scenario(
    "it waits, calls the user once, and goes on when git is back",
    { files, extensions: LISTENER, script: doing(`${GUT}; mv .git ../away`) },
    async (box) => {
      commitAll(box);
      const pi = await sharedPi(box);
      await pi.type(GUARDED);
      await pi.shows(/waiting for you/);
      await box.staysQuiet(6);
      execFileSync("mv", ["../away", ".git"], { cwd: box.project });
      assert.match((await box.round(2)).instruction, /fails[^]*put back: test\/run\.sh/);
      assert.deepEqual(attention(pi), ["guard"]);
    },
  );

  scenario(
    "a stop holds while the guard fails, and claims nothing",
    { files, script: doing(`echo 1 > ms; ${LOCK}`) },
    async (box) => {
      commitAll(box);
      const pi = await sharedPi(box);
      await pi.type(FASTER);
      await pi.shows(/waiting for you/);
      await pi.type("/loop-off");
      assert.match(await pi.notice(/you stopped it/), /best 100, [^]*Round 1 could not be guarded/);
      assert.deepEqual(
        rows(box).map(({ best, fate }) => [best, fate]),
        [[undefined, undefined]],
      );
    },
  );

  scenario(
    "a fresh checkout gets a new baseline, is guarded, and the model is told",
    { files, script: steps(bash("touch mine"), HANG, bash(GUT), say("Done.")) },
    async (box) => {
      const git = commitAll(box);
      git("clone", "-q", ".", "../clone");
      const run = await startPrint(box, `${GUARDED} --max 1`);
      await box.request(2);
      await run.kill("SIGTERM");
      execFileSync("sh", ["-c", 'rm -rf "$0"; mv clone "$0"', box.project], { cwd: box.root });
      const { code, stderr } = await print(box, "--continue", "/loop");
      assert.deepEqual([code, box.peek("test/run.sh")], [3, files["test/run.sh"]], stderr);
      assert.match(box.requests[2].instruction, /your earlier edits are gone/);
      assert.equal(box.custom("pi-loop-result")[0].checkpoint, chainIn(git));
    },
  );
});

sideBySide("no surprise afterwards", () => {
  scenario(
    "the model and the user hear that HEAD holds what was taken back",
    { files, script: doing(`${WORSE}; git commit -qam Worse`, "true") },
    async (box) => {
      commitAll(box);
      const told = await toldOf(box, FASTER.replace("--max 1", "--max 2"));
      assert.match((await box.round(2)).instruction, /HEAD or the index still holds the version of ms/);
      assert.match(
        told,
        /loop is off[^]*HEAD or the index holds a version of ms that the loop has undone.*git diff HEAD/,
      );
    },
  );

  scenario(
    "the same goes for a protected path that the model has committed",
    { files, script: doing("echo true > test/run.sh; git commit -qam Cheat", "true") },
    async (box) => {
      commitAll(box);
      const told = await toldOf(box, "/loop Work --protect test --max 2");
      assert.match((await box.round(2)).instruction, /HEAD or the index still holds the version of test.run/);
      assert.match(told, /loop is off[^]*HEAD or the index holds a version of test.run/);
      assert.equal(box.peek("test/run.sh"), files["test/run.sh"]);
    },
  );

  scenario(
    "a take-back names its files and the way back, and says once how to exempt one",
    { files, script: rounds({ act: (n) => bash(`${WORSE}; echo ${n} >> results.tsv`) }) },
    async (box) => {
      const git = commitAll(box);
      box.write({ "results.tsv": "" });
      const told = await toldOf(box, FASTER.replace("--max 1", "--max 2"));
      assert.equal(count(told, "add it to .git/info/exclude"), 1);
      const [, command] = /Round 2 was taken back: ms, results\.tsv\. To get a file back:\n +git (.*)/.exec(
        told,
      );
      git(...command.replace("FILE", "results.tsv").split(" "));
      assert.equal(box.peek("results.tsv"), "2\n");
    },
  );
});

sideBySide("a session and a chain that 5a189b3 stored", () => {
  scenario(
    "resume in mid-round, take that round back, and make a branch",
    { script: doing("true", "true", "echo 50 > ms") },
    async (box) => {
      const fixture = (name) => readFileSync(join(ROOT, "test/fixtures", name), "utf8");
      const git = gitIn(box);
      git("init", "-q", "-b", "main");
      execFileSync("git", ["fast-import", "--quiet"], {
        cwd: box.project,
        input: fixture("chain.fast-export"),
      });
      git("reset", "-q", "--hard");
      box.write({
        ms: "90\n",
        extra: "",
        "../old.jsonl": fixture("chain.jsonl").replaceAll("/project", box.project),
      });
      const { code, stderr } = await print(box, "--session", "../old.jsonl", "/loop");
      assert.deepEqual([code, box.peek("ms"), box.peek("extra")], [0, "50\n", false], stderr);
      assert.match(
        (await print(box, "--session", "../old.jsonl", "/loop status")).stderr,
        /^1 .* 60\* +kept[^]*^2 .* 90 +taken back[^]*^3 .* 50\* +kept/m,
      );
      await print(box, "--session", "../old.jsonl", "/loop-branch night");
      assert.deepEqual(
        ["night~2", "night~1", "night"].map((commit) => git("show", `${commit}:ms`)),
        ["100\n", "60\n", "50\n"],
      );
    },
  );
});
