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
  sleep,
  startCommand,
  startPi,
  steps,
  until,
} from "../../harness/scenario.js";

const files = { code: "1\n", notes: "one\n", old: "x", "test/a": "1\n", ".gitignore": ".env\n/data\n" };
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
    assert.match(await run(box, BEST), /taken back: bad, code\. /);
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

  scenario(
    "is named, and stays, if the model has changed that file too, before or after",
    { files },
    async (box) => {
      commitAll(box);
      box.model.script = steps(
        saving(box, { notes: "mine\n" }, bash("echo its >> notes; echo its >> code; touch bad")),
        saving(box, { code: "its\nmine\n" }, say("Done.")),
      );
      assert.match(await run(box, BEST), /code: both you and round 1[^]*notes: both you and round 1/);
      assert.deepEqual(["notes", "code", "bad"].map(box.peek), ["mine\nits\n", "its\nmine\n", false]);
    },
  );

  scenario(
    "or while Pi is down after a crash in a call, stays",
    { files, script: steps(bash("touch bad; rm old; sleep 600"), say("Done.")) },
    async (box) => {
      const git = commitAll(box);
      let pi = await startPi(box);
      await pi.type(BEST);
      await until(() => !box.peek("old"));
      await sleep(300);
      await pi.kill();
      box.write({ notes: "two\n", mine: "1" });
      rmSync(join(box.project, "test/a"));
      pi = await startPi(box, "--continue");
      await pi.notice(/--max limit/);
      assert.equal(git("status", "--short"), " M notes\n D test/a\n?? mine\n");
    },
  );
});

sideBySide("--protect holds while the model answers a message", () => {
  for (const [when, options, shown] of [
    ["during the check", '--check "test $LOOP_ROUND = 0 -o -f ../go || sleep 600"', /#1 checking/],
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
      await pi.shows(shown);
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
    "of many files, the unnamed come first, and a command lists all",
    {
      files: { ...files, "make.sh": "echo 2 > zz" },
      script: doing("touch bad a b c d e f g h i j; sh make.sh"),
    },
    async (box) => {
      commitAll(box);
      const text = await run(box, BEST);
      const [, command] = /taken back: zz, a, .* and 4 more\. To list all:\n(.*)/.exec(text);
      assert.equal(
        execFileSync("sh", ["-c", command], { cwd: box.project, encoding: "utf8" }).trim().split("\n").length,
        12,
      );
      paste(box, "To get a file back", text.replace(":/FILE", ":/zz"));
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

  scenario(
    "a second loop that undoes work is refused in one working tree",
    { files, script: () => HANG },
    async (box) => {
      commitAll(box);
      await (await startPi(box)).type(BEST);
      await box.request(1);
      const { code, stderr } = await print({ ...box, project: join(box.project, "test") }, BEST);
      assert.deepEqual([code, /git worktree add/.test(stderr)], [2, true]);
    },
  );
});
