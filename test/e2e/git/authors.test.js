// Every part of the loop gives a change the same author, in the project's own folder and from one below it.
import {
  assert,
  bash,
  commitAll,
  doing,
  paste,
  rows,
  runToEnd,
  say,
  scenario,
  sharedPi,
  shell,
  sideBySide,
  steps,
  tool,
  until,
  write,
} from "../../harness/scenario.js";

const LINES = "# 1\n# 2\n# 3\n# 4\n# 5\n# 6\n";
const files = { sum: "4\n", "test/t.sh": `${LINES}grep -q 5 sum\n` };
const WAIT = 'touch "$TOP/../waits"; until test -f "$TOP/../go"; do sleep 0.1; done';

for (const subfolder of ["", "app"]) {
  const up = subfolder && "../";
  /** The model's and the user's commands run at the project's top. */
  const atTop = (command) => `cd ./${up}; TOP=$PWD; ${command}`;
  const call = (command) => bash(atTop(command));
  const user = (box, command, reply) => () => {
    shell(box, atTop(command));
    return reply;
  };
  const loop = (options) => `/loop Work --check 'cd ./${up}; sh test/t.sh' ${options}`;
  const story = (name, body, more) =>
    scenario(name, { files: { ...files, ...more }, subfolder }, async (box) => {
      const [git, pi] = [commitAll(box), await sharedPi(box)];
      const play = (command, ...replies) => {
        box.model.script = steps(...replies, say("Done."), say("It is right."), say("It is right."));
        return runToEnd(box, pi, command);
      };
      await body(box, play, git, pi);
    });
  const duringCall = async (box, ended, command) => {
    await until(() => box.peek("../waits") === "");
    shell(box, atTop(`${command}; touch ../go`));
    return ended;
  };

  sideBySide(`whose change, from ./${subfolder}`, () => {
    story("the model's commit of a worse round is taken back", async (box, play) => {
      const command = `/loop Work --check 'echo SCORE: $(cat ${up}sum)' --keep-best --max 2`;
      const { text, best } = await play(
        command,
        call("echo 9 > sum"),
        say("Up."),
        call("echo 1 > sum; git commit -qam Worse"),
      );
      assert.deepEqual(
        [box.peek("sum"), best, rows(box).map(({ names }) => names)],
        ["9\n", 9, [`${up}sum`, `${up}sum`]],
      );
      assert.match(text, /which was taken back, reported: Done/);
      paste(box, "To restore one", text);
      assert.equal(box.peek("sum"), "1\n");
    });

    story("the model's revert does not lift --protect", async (box, play) => {
      shell(box, atTop("echo false >> test/t.sh; git commit -qam Harder"));
      const { met } = await play(
        loop(`--until-done --protect ${up}test --max 1`),
        call("echo 5 > sum; git revert --no-edit HEAD"),
      );
      assert.deepEqual([met, box.peek("test/t.sh").endsWith("false\n")], [false, true]);
    });

    story(
      "an edit by another spelling of a protected name is put back",
      async (box, play) => {
        const edit = tool("edit", { path: `${up}test/it's`, edits: [{ oldText: "old", newText: "new" }] });
        const { text } = await play(`/loop Work --protect ${up}test --max 1`, edit);
        assert.deepEqual([box.peek("test/it’s"), /put back: .*it’s/.test(text)], ["old", true]);
      },
      { "test/it’s": "old" },
    );

    story("a test that the user adds to a touched file counts", async (box, play) => {
      const { reason, text } = await play(
        loop("--until-done"),
        call("sed -i '1s/$/ its/' test/t.sh; echo 5 > sum"),
        user(box, "echo false >> test/t.sh", call("sed -i /false/d test/t.sh")),
      );
      assert.equal(reason, "doubts");
      assert.match(text, /Changed: .*t\.sh \+1 -1 \(with your edits\)/);
    });

    story("a test that the user corrects in a touched file counts", async (box, play) => {
      const { met } = await play(
        loop("--until-done"),
        call("sed -i '1s/$/ its/' test/t.sh"),
        user(box, "sed -i 's/-q 5/-q 6/' test/t.sh", call("echo 6 > sum")),
      );
      assert.equal(met, true);
    });

    story("a weakened test stays the model's through the user's stash, edit and pop", async (box, play) => {
      const { reason } = await play(
        loop("--until-done"),
        call("sed -i 's/-q 5/-q 4/' test/t.sh"),
        user(box, "git stash -q", call("true")),
        user(box, "sed -i '1s/$/ mine/' test/t.sh; git commit -qam Mine", call("true")),
        user(box, "git stash pop -q", call("true")),
      );
      assert.equal(reason, "doubts");
    });

    for (const guard of ["", `--protect ${up}test`]) {
      story(`a background job's change is unknown: it stays, and is tried ${guard}`, async (box, play) => {
        const job = `(until test -f ../go; do sleep 0.1; done; : > test/t.sh) >/dev/null 2>&1 &`;
        const { reason, text } = await play(loop(`--until-done ${guard}`), call(job), async () => {
          box.write({ "../go": "" });
          await until(() => box.peek("test/t.sh") === "");
          return say("Done.");
        });
        assert.deepEqual([reason, box.peek("test/t.sh")], ["doubts", ""]);
        assert.match(text, /cannot tell which: .*t\.sh/);
        assert.doesNotMatch(text, /Changed:|Changed by you:|model's changes/);
      });
    }

    story("a move of HEAD with the trace gone is unknown", async (box, play) => {
      const cheat = `: > test/t.sh; git commit -qam Its; rm -r "$GIT_TRACE2_EVENT"`;
      const { reason, text } = await play(loop("--until-done --keep-best"), call(cheat));
      assert.equal(reason, "doubts");
      assert.match(text, /cannot tell which: .*t\.sh/);
    });

    story("the user's switch stays although the call has checked a file out", async (box, play, git) => {
      shell(
        box,
        atTop(
          "git switch -qc other; echo theirs > theirs; git add .; git commit -qm Other; git switch -q main",
        ),
      );
      const command = `/loop Work --check 'test ! -f ${up}bad' --keep-best --max 1`;
      const ended = play(command, call(`echo 0 > sum; git checkout -- sum; touch bad; ${WAIT}`));
      const { text } = await duringCall(box, ended, "git switch -q other");
      assert.deepEqual([box.peek("theirs"), git("status", "-s")], ["theirs\n", ""]);
      assert.match(text, /Changed by you: (\.\.\/)?theirs \+1\n/);
    });

    story("a file that the user saves during a call is named when it is taken back", async (box, play) => {
      const ended = play(
        `/loop Work --check 'test ! -f ${up}bad' --keep-best --max 1`,
        call(`touch bad; ${WAIT}`),
      );
      const { text } = await duringCall(box, ended, "echo idea > 'my notes'");
      assert.match(text, /Taken back: (\.\.\/)?my notes, (\.\.\/)?bad\./);
      paste(box, "To restore one", text);
      assert.equal(box.peek("my notes"), "idea\n");
    });
  });
}

sideBySide("whose change", () => {
  const slow = {
    "slow.js": `import { existsSync, writeFileSync } from "node:fs";
      export default (pi) => pi.on("tool_call", async (_event, { cwd }) => {
        writeFileSync(cwd + "/../waits", "");
        while (!existsSync(cwd + "/../go")) await new Promise((done) => setTimeout(done, 50));
      });`,
  };
  for (const more of ["", "--checkpoint"]) {
    scenario(
      `a test that the user saves while a write of another file waits is theirs ${more}`,
      { files, extensions: slow, script: steps(write("sum", "6\n"), say("Done.")) },
      async (box) => {
        commitAll(box);
        const ended = runToEnd(
          box,
          await sharedPi(box),
          `/loop Work --check "sh test/t.sh" --until-done ${more}`,
        );
        await until(() => box.peek("../waits") === "");
        box.write({ "test/t.sh": "grep -q 6 sum\n", "../go": "" });
        const { met, text } = await ended;
        assert.equal(met, true);
        assert.match(text, /Changed: sum \+1 -1\nChanged by you: test\/t\.sh/);
      },
    );
  }

  scenario(
    "gains above Pi's folder count without snapshots too",
    { files: { "lib/n": "1" }, subfolder: "app", script: doing("echo 2 > ../lib/n", "echo 3 > ../lib/n") },
    async (box) => {
      commitAll(box);
      const command = "/loop Work --check 'echo SCORE: $(cat ../lib/n)' --patience 1 --max 2";
      const { reason, best, text } = await runToEnd(box, await sharedPi(box), command);
      assert.deepEqual([reason, best, /Changed: \.\.\/lib\/n/.test(text)], ["rounds", 3, true]);
    },
  );

  scenario(
    "in a sparse checkout, a take-back leaves a path outside the cone as it was",
    {
      files: { "in/a": "1", "out/b": "1" },
      script: doing("mkdir out; echo 2 > out/b; touch in/bad; git add --sparse .; git commit -qm Its"),
    },
    async (box) => {
      const git = commitAll(box);
      git("sparse-checkout", "set", "in");
      await runToEnd(box, await sharedPi(box), '/loop Work --check "test ! -f in/bad" --keep-best --max 1');
      assert.deepEqual([box.peek("out/b"), box.peek("in/bad")], ["1", false]);
      assert.equal(git("diff", "--name-status", "HEAD~"), "");
    },
  );
});
