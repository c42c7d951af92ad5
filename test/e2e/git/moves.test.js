// What the user's pull, merge, switch or commit brings is theirs, whenever it happens.
import { execFileSync } from "node:child_process";
import {
  assert,
  bash,
  commitAll,
  say,
  scenario,
  sharedPi,
  sideBySide,
  startPi,
  steps,
  until,
} from "../../harness/scenario.js";

const LINES = "a\nb\nc\nd\ne\nf\ng\nh\n";
const files = { code: LINES, "test/a": LINES, "old/x": "x\n" };
/** Holds a tool call or the check until the user has acted. */
const WAIT = "touch ../waits; until test -f ../go; do sleep 0.1; done";
const LOSE = "sed -i s/a/its/ code test/a; touch bad";
const UPSTREAM = `git clone -q . ../up; cd ../up; sed -i s/h/up/ code test/a; git rm -q old/x; echo n > new; git add new
  git -c user.name=U -c user.email=u@example.com commit -qam Up`;
const PULL = "git pull -q --rebase --autostash ../up main";
const PULLED = LINES.replace("h", "up");

/** `when` is "call", "check" or "thinking". */
async function play(box, { before = "", round = LOSE, when, user, inPi }) {
  const sh = (script) =>
    execFileSync("sh", ["-ec", script], { cwd: box.project, env: box.env, stdio: "pipe" });
  const git = commitAll(box);
  sh(`(${UPSTREAM}); ${before}`);
  box.model.script = steps(bash(when === "call" ? `${round}; ${WAIT}` : round), () => {
    if (when === "thinking") sh(user);
    return say("Done.");
  });
  const pi = await sharedPi(box);
  const check = `${when === "check" ? `test $LOOP_ROUND = 0 || { ${WAIT}; }; ` : ""}test ! -f bad`;
  await pi.type(`/loop Work --keep-best --protect test --max 1 --check '${check}'`);
  if (when !== "thinking") {
    await until(() => box.peek("../waits") === "");
    await (inPi ? pi.ask("bash", { command: user }) : sh(user));
    box.write({ "../go": "" });
  }
  await pi.notice(/The loop is off/, 90);
  return { pi, git, text: pi.notices.join("\n"), status: git("status", "--short") };
}

sideBySide("the user's pull stays, and the round goes", () => {
  for (const [name, how] of Object.entries({
    "during a call": { when: "call" },
    "during the check": { when: "check" },
    "while the model thinks": { when: "thinking" },
    "typed in Pi during a call": { when: "call", inPi: true },
    "where the model uses git too": { when: "call", round: `${LOSE}; git status; git -C ../up pull -q` },
    "where git converts line ends": {
      when: "call",
      before: "git config core.autocrlf true; rm code test/a; git checkout -q .",
    },
  })) {
    scenario(name, { files }, async (box) => {
      const { text, status } = await play(box, { ...how, user: PULL });
      const contents = ["code", "test/a", "new"].map((path) => box.peek(path).replaceAll("\r", ""));
      assert.deepEqual([status, contents, box.peek("old")], ["", [PULLED, PULLED, "n\n"], false]);
      assert.doesNotMatch(text, /HEAD or the index/);
    });
  }

  scenario("and so does an uncommitted edit that it has stashed", { files }, async (box) => {
    const { status } = await play(box, { before: "sed -i s/d/mine/ code", when: "call", user: PULL });
    assert.deepEqual([status, box.peek("code")], [" M code\n", PULLED.replace("d", "mine")]);
  });
});

sideBySide("the user's commit", () => {
  for (const when of ["call", "thinking"]) {
    scenario(`of the model's line wins (${when})`, { files }, async (box) => {
      const { status, text } = await play(box, {
        when,
        user: "sed -i s/its/mine/ code; git commit -qm Mine code",
      });
      assert.deepEqual([status, box.peek("code")], ["", LINES.replace("a", "mine")]);
      assert.doesNotMatch(text, /An edit of yours/);
    });

    scenario(
      `lifts no --protect, and no commit of the revert is advised (${when})`,
      { files },
      async (box) => {
        const { text } = await play(box, { when, round: ": > test/a", user: "git commit -qam Mine" });
        assert.equal(box.peek("test/a"), LINES);
        assert.match(text, /holds a version of test\/a that the loop has undone/);
        assert.doesNotMatch(text, /add and commit/);
      },
    );
  }

  for (const user of ["git reset -q --soft HEAD~", "git rm -q --cached code; git commit -qm Untrack"]) {
    scenario(`takes nothing out of the files: ${user}`, { files }, async (box) => {
      await play(box, { before: "sed -i s/h/mine/ code; git commit -qam Mine", when: "call", user });
      assert.equal(box.peek("code"), LINES.replace("h", "mine"));
    });
  }

  scenario("is what /loop-branch builds on", { files }, async (box) => {
    const { pi, git } = await play(box, { round: "echo its > its", when: "call", user: PULL });
    await pi.type("/loop-branch night");
    assert.equal(
      git("diff", "--name-only", "HEAD", "night") + git("rev-list", "--count", "night..HEAD"),
      "its\n0\n",
    );
  });
});

sideBySide("a move of HEAD", () => {
  scenario("by a stash and a switch of the user's stays", { files }, async (box) => {
    const before = "git fetch -q ../up main:other";
    const { status, text } = await play(box, {
      before,
      when: "thinking",
      user: "git stash -q; git switch -q other",
    });
    assert.deepEqual([status, box.peek("code"), /left the checkout/.test(text)], ["", PULLED, false]);
  });

  for (const [what, how] of Object.entries({
    "by a script of the model's": { round: `${LOSE}; sh ../save.sh`, user: "true" },
    "with no reflog": {
      before: "git config core.logAllRefUpdates false; rm -r .git/logs",
      user: "git commit -qam Mine",
    },
  })) {
    scenario(
      `${what} lifts no guard`,
      { files: { ...files, "../save.sh": "git commit -qam Its" } },
      async (box) => {
        await play(box, { when: "call", ...how });
        assert.deepEqual(["code", "test/a", "bad"].map(box.peek), [LINES, LINES, false]);
      },
    );
  }

  scenario(
    "is traced only while a tool runs, and the user's own trace comes back",
    { files },
    async (box) => {
      commitAll(box);
      box.env.GIT_TRACE2_EVENT = "/dev/null";
      box.model.script = steps(bash("echo $GIT_TRACE2_EVENT"), say("Done."));
      const pi = await startPi(box);
      await pi.type("/loop Work --checkpoint --delay 1h");
      await pi.shows(/↻/);
      assert.match(box.requests[1].last, /\.git\/pi-loop-trace-/);
      assert.equal((await pi.ask("bash", { command: "echo $GIT_TRACE2_EVENT" })).output, "/dev/null\n");
    },
  );
});
