// The loop undoes only the model's work, and says all that it undoes.
import { execFileSync } from "node:child_process";
import { rmSync } from "node:fs";
import { join } from "node:path";
import { PI } from "../../harness/sandbox.js";
import {
  assert,
  bash,
  commitAll,
  doing,
  HANG,
  paste,
  print,
  say,
  scenario,
  sharedPi,
  sideBySide,
  startCommand,
  startPi,
  steps,
  until,
  write,
} from "../../harness/scenario.js";

const LINES = "a\nb\nc\nd\ne\n";
const files = {
  "test/b": LINES,
  code: "1\n",
  notes: "one\n",
  old: "x",
  "test/a": "1\n",
  ".gitignore": ".env\n/data\n",
};
const BEST = '/loop Work --keep-best --check "test ! -f bad" --max 1';
/** The user saves these files while the model thinks of this reply. */
const saving = (box, saved, reply) => () => {
  box.write(saved);
  return reply;
};

async function run(box, command) {
  const pi = await sharedPi(box);
  await pi.type(command);
  await pi.notice(/The loop is off/);
  return pi.notices.join("\n");
}

sideBySide("what the user saves while the model thinks", () => {
  scenario("stays when the round is taken back", { files }, async (box) => {
    const git = commitAll(box);
    const last = () => {
      rmSync(join(box.project, "old"));
      return saving(box, { "new/deep/mine": "3" }, say("Done."))();
    };
    box.model.script = steps(
      saving(box, { first: "1" }, bash("touch bad")),
      saving(box, { notes: "two\n" }, bash("echo 2 > code; mkdir made")),
      last,
    );
    assert.match(await run(box, BEST), /taken back: code, bad\. /);
    assert.equal(git("status", "--short"), " M notes\n D old\n?? first\n?? new/\n");
  });

  scenario("stays under --protect, and the model's change beside it does not", { files }, async (box) => {
    commitAll(box);
    box.model.script = steps(
      saving(box, { "test/mine": "1" }, bash("rm test/a; touch test/its")),
      say("Done."),
    );
    await run(box, "/loop Work --protect test --max 1");
    assert.deepEqual(["test/mine", "test/a", "test/its"].map(box.peek), ["1", "1\n", false]);
  });

  for (const [what, saved, kept, overlaps] of [
    ["with the same bytes", "its\nb\nc\nd\ne\n", LINES, false],
    ["in another line", "its\nb\nc\nd\nmine\n", "a\nb\nc\nd\nmine\n", false],
    ["in the model's line and another", "its;\nb\nc\nd\nmine\n", "a\nb\nc\nd\nmine\n", true],
  ]) {
    for (const [how, call, command] of [
      ["a shell call", bash("sed -i s/a/its/ test/b; touch bad"), BEST],
      ["a write", write("test/b", LINES.replace("a", "its")), "/loop Work --protect test --max 1"],
    ]) {
      scenario(`${what} lifts no guard on ${how}`, { files }, async (box) => {
        commitAll(box);
        box.model.script = steps(call, saving(box, { "test/b": saved }, say("Done.")));
        const text = await run(box, command);
        assert.deepEqual([box.peek("test/b"), /An edit of yours in test\/b/.test(text)], [kept, overlaps]);
        if (!overlaps) return;
        paste(box, "To get your version", text);
        assert.equal(box.peek("test/b"), saved);
      });
    }
  }

  scenario("stays if the model changes that file afterwards", { files }, async (box) => {
    commitAll(box);
    box.model.script = steps(
      saving(box, { notes: "mine\n", code: "mine\n" }, write("notes", "its\n")),
      write("new/bad", "1"),
      saving(box, { old: "mine" }, bash("echo its >> code; touch bad")),
      say("Done."),
    );
    await run(box, BEST);
    assert.deepEqual(["notes", "code", "old", "new"].map(box.peek), ["mine\n", "mine\n", "mine", false]);
  });

  scenario("is named in the ending if it is protected", { files }, async (box) => {
    commitAll(box);
    box.model.script = steps(bash("true"), saving(box, { "test/a": "", notes: "" }, say("Done.")));
    assert.match(await run(box, "/loop Work --protect test --max 1"), /Changed by you: test\/a -1, notes/);
  });
});

sideBySide("a write to a protected file is put back", () => {
  const redirect = `export default (pi) => pi.on("tool_call", ({ input }) => { if (input.path === "moved") input.path = "test/a"; });`;
  for (const path of ["link/a", "hard", "moved"]) {
    scenario(`by the name ${path}`, { files, extensions: { "redirect.js": redirect } }, async (box) => {
      execFileSync("sh", ["-c", "ln -s test link; test $0 != hard || ln test/a hard", path], {
        cwd: box.project,
      });
      commitAll(box);
      box.model.script = steps(write(path, ""), say("Done."));
      assert.match(await run(box, "/loop Work --protect test --max 1"), /put back: test\/a/);
      assert.equal(box.peek("test/a"), "1\n");
    });
  }
});

sideBySide("after a crash", () => {
  for (const [when, replies, status] of [
    ["between calls, what the user saves stays", [bash("touch bad; rm old"), HANG], " M notes\n"],
    ["in a call, its changes are the round's", [bash("touch bad; rm old; sleep 60")], ""],
  ]) {
    scenario(when, { files, script: steps(...replies, say("Done.")) }, async (box) => {
      const git = commitAll(box);
      let pi = await startPi(box);
      await pi.type(BEST);
      await until(() => !box.peek("old") && box.requests.length === replies.length);
      await pi.kill();
      if (status) box.write({ notes: "two\n" });
      pi = await startPi(box, "--continue");
      await pi.notice(/--max limit/);
      assert.equal(git("status", "--short"), status);
    });
  }
});

sideBySide("--protect holds while the model answers a message", () => {
  for (const [when, options, shown] of [
    ["during the check", '--check "test $LOOP_ROUND = 0 -o -f ../go || sleep 600"', /checking/],
    ["in a wait", "", /↻/],
  ]) {
    scenario(when, { files }, async (box) => {
      commitAll(box);
      const cheat = bash("echo 0 > test/a; echo asked > notes; touch ../go");
      box.model.script = steps(
        bash("true"),
        say("One."),
        saving(box, { "test/mine": "1" }, cheat),
        say("Answered."),
      );
      const pi = await sharedPi(box);
      await pi.type(`/loop Work --protect test --delay 1h ${options}`);
      await pi.shows(shown, 1);
      await pi.type("/loop-tell Look again");
      await pi.notice(/In answer to you, the model changed protected paths, which were put back: test\/a\. /);
      await box.request(4);
      if (options) await pi.shows(/↻/).then(() => pi.type("/loop"));
      assert.match((await box.round(2)).instruction, /your answer did to them was put back: test\/a/);
      assert.deepEqual(["test/a", "test/mine", "notes"].map(box.peek), ["1\n", "1", "asked\n"]);
    });
  }
});

sideBySide("nothing is undone unsaid", () => {
  scenario(
    "of many files, those from before and the unnamed come first, and a command lists all",
    {
      files: { ...files, "make.sh": "echo 2 > zz" },
      script: doing("touch bad a b c d e f g h i j; sh make.sh; rm old"),
    },
    async (box) => {
      commitAll(box);
      const text = await run(box, BEST);
      const [, command] = /taken back: old, zz, a, .* and 5 more\. To list all:\n(.*)/.exec(text);
      assert.equal(
        execFileSync("sh", ["-c", command], { cwd: box.project, encoding: "utf8" }).trim().split("\n").length,
        13,
      );
      paste(box, "To get a file back", text.replace("FILE", "zz"));
      assert.equal(box.peek("zz"), "2\n");
    },
  );

  scenario(
    "what the check wrote after a round that changed nothing is named",
    { files, script: doing("true") },
    async (box) => {
      commitAll(box);
      assert.match(
        await run(box, '/loop Work --keep-best --check "echo $LOOP_ROUND > notes" --max 1'),
        /during the check of round 1 was taken back: notes\. To get/,
      );
    },
  );

  scenario(
    "an ignored file that a round has deleted is lost",
    {
      files: { ...files, ".env": "key", "data/a": "1", "data/b": "2" },
      script: doing("rm .env data/a; touch bad"),
    },
    async (box) => {
      commitAll(box);
      const [ending] = /The loop is off[^]*/.exec(await run(box, BEST));
      assert.match(ending, /so it is lost: \.env, data\/a\n/);
    },
  );

  scenario(
    "the loop's own output is no part of a round",
    { files, script: doing("touch bad", "touch bad") },
    async (box) => {
      commitAll(box);
      const command = [
        "-c",
        'exec "$@" >loop.log 2>&1',
        "sh",
        PI,
        "-p",
        ...box.load,
        BEST.replace("--max 1", "--max 2"),
      ];
      assert.equal(await (await startCommand(box, command, { command: "sh" })).exit, 0);
      assert.match(
        box.peek("loop.log"),
        /^The loop is on[^]*Round 1 was taken back: bad\. [^]*Round 2 was taken back: bad\. [^]*No file has changed/,
      );
    },
  );

  for (const [first, second] of [
    [BEST, BEST],
    [BEST, "/loop Other work"],
    ["/loop Other work", BEST],
  ]) {
    scenario(`"${second}" is refused beside "${first}"`, { files, script: () => HANG }, async (box) => {
      commitAll(box);
      await (await startPi(box)).type(first);
      await box.request(1);
      const { code, stderr } = await print({ ...box, project: join(box.project, "test") }, second);
      assert.deepEqual([code, /git worktree add/.test(stderr), box.requests.length], [2, true, 1]);
    });
  }

  scenario(
    "the ending gives what the files score after a take-back has left an ignored file",
    {
      files: { ...files, ms: "50", "data/more": "0" },
      script: doing("echo 30 > ms", "echo 40 > data/more; touch new"),
    },
    async (box) => {
      commitAll(box);
      const text = await run(
        box,
        "/loop Work --keep-best --minimize ms --max 2 --check 'echo ms: $(($(cat ms) + $(cat data/more)))'",
      );
      assert.match(
        text,
        /The best was 30, after round 1, and the last check of those files read 70 \(ms, lower is better\)\.\n/,
      );
      const { best, formerBest } = box.custom("pi-loop-result")[0];
      assert.deepEqual([best, formerBest], [70, 30]);
    },
  );
});
