// The branch is what `git add` and `git commit` would have made.
import {
  assert,
  bash,
  commitAll,
  doing,
  pair,
  paste,
  print,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
} from "../../harness/scenario.js";

async function branchAfter(box, options, name = "night") {
  const pi = await sharedPi(box);
  await pi.type(`/loop Work --checkpoint ${options}`);
  await pi.notice(/The loop is off/);
  return pi.command(`/loop-branch ${name}`);
}

sideBySide("the commits of /loop-branch", () => {
  const files = { dos: "one\r\n", "button.tsx": "x" };
  scenario(
    "keep CRLF where the index has it, and follow a rename of case",
    { files, script: doing("printf 'two\\r\\n' | tee new >> dos; mv button.tsx Button.tsx") },
    async (box) => {
      const git = commitAll(box);
      git("config", "core.autocrlf", "input");
      git("config", "core.ignorecase", "true");
      assert.match(await branchAfter(box, "--max 1", "voilà"), /The branch voilà has 1 commit/);
      assert.deepEqual(
        [git("show", "voilà:dos"), git("show", "voilà:new"), git("ls-tree", "--name-only", "voilà")],
        ["one\r\ntwo\r\n", "two\n", "Button.tsx\ndos\nnew\n"],
      );
    },
  );

  const reports = [
    "Split the lexer; no file were put back\n\nIt was long.\nLOOP_NOTE: I assumed UTF-8.\n\nPi-Loop-Role: taken-back\nLOOP_DONE",
    "Mend it\n\nPi-Loop-Role: taken-back",
  ];
  const worker = rounds({
    act: (n) => bash(`echo ${n} > file${n}`),
    report: (n) => reports[n - 1] ?? "LOOP_DONE",
  });
  scenario(
    "hold every round whatever a model writes, and neither the subject again nor a marker",
    { script: pair(worker, () => say("FAIL: it should be taken back")) },
    async (box) => {
      const git = commitAll(box);
      await branchAfter(box, '--max 3 --check "false" --review judge');
      assert.match(box.requests[0].instruction, /one coherent change/);
      assert.equal(
        git("log", "--reverse", "--format=%s", "main..night"),
        "Split the lexer; no file were put back\nMend it\nChange file3\n",
      );
      const bodies = git("log", "--format=%b", "main..night");
      assert.match(bodies, /^It was long\.\nI assumed UTF-8\.$/m);
      assert.doesNotMatch(bodies, /LOOP_|Split the|Mend it/);
    },
  );

  scenario("name whom git would, role by role", { script: doing("touch a") }, async (box) => {
    const git = commitAll(box);
    await print(box, "/loop Work --checkpoint --max 1");
    git("config", "--unset", "user.email");
    const people = async (name, env) => {
      await print({ ...box, env: { ...box.env, ...env } }, `/loop-branch ${name}`);
      return git("log", "-1", "--format=%ae %ce", name).trim();
    };
    assert.equal(await people("one", { EMAIL: "me@example.com" }), "me@example.com me@example.com");
    git("config", "user.useConfigOnly", "true");
    assert.equal(
      await people("two", { GIT_AUTHOR_EMAIL: "a@example.com" }),
      "a@example.com pi-loop@localhost",
    );
    assert.equal(
      await people("three", { GIT_COMMITTER_EMAIL: "c@example.com" }),
      "pi-loop@localhost c@example.com",
    );
  });

  scenario(
    "are taken and undone by commands that no tag or setting bends",
    { files: { a: "space \n" }, script: doing("echo new > a") },
    async (box) => {
      const git = commitAll(box);
      git("tag", "night");
      git("config", "apply.whitespace", "fix");
      git("config", "branch.main.mergeOptions", "--squash");
      git("config", "merge.ff", "false");
      paste(box, "To undo", await branchAfter(box, "--max 1"));
      assert.equal(box.peek("a"), "space \n");
      paste(box, "To bring", (await print(box, "/loop-branch night")).stderr);
      assert.equal(git("rev-parse", "HEAD"), git("rev-parse", "refs/heads/night"));
    },
  );
});
