import { statSync } from "node:fs";
import { join } from "node:path";
import {
  assert,
  bash,
  chainIn,
  commitAll,
  doing,
  HANG,
  held,
  pair,
  print,
  rows,
  say,
  scenario,
  sharedPi,
  sideBySide,
  startPi,
  steps,
  subjects,
  toldOf,
  until,
} from "../../harness/scenario.js";
import { startTerminal } from "../../harness/terminal.js";

const files = { ms: "100\n", notes: "one\ntwo\nthree\nfour\nfive\nsix\n" };
const CHECK = `--check 'echo "$LOOP_ROUND $LOOP_BEST" >> ../checks; echo "time: $(cat ms) ms"; test ! -f broken'`;
const FASTER = `/loop Make it fast --keep-best --minimize time ${CHECK}`;
const fates = (box) => rows(box).map(({ fate }) => fate);

/** Round 1 is kept, and round 2 has changed a file and is still at work. */
async function inUnfinishedRound(box) {
  box.model.script = steps(bash("echo 50 > ms"), say("One."), bash("echo 1 > ms; sleep 600"));
  const git = commitAll(box);
  const pi = await startPi(box);
  await pi.type(FASTER);
  await until(() => box.peek("ms") === "1\n");
  return { git, pi };
}

sideBySide("--keep-best", () => {
  const ideas = [
    "echo 60 > ms",
    "echo 90 > ms; rm notes; mkdir new; touch new/file; echo tried > PROGRESS.md",
    "echo 10 > ms; touch broken",
    "echo 59.5 > ms; git commit -qam 'By the model'",
    "echo 40 > ms",
    "echo 70 > ms",
  ];
  scenario(
    "only a round above the best is kept; the rest stays in the chain",
    { files, script: doing(...ideas) },
    async (box) => {
      const git = commitAll(box);
      const { code, stderr } = await print(box, `${FASTER} --noise 2% --fresh --max 6`);
      assert.equal(code, 0, stderr);
      assert.deepEqual(fates(box), ["kept", "back", "back", "back", "kept", "back"]);
      assert.deepEqual(["ms", "notes", "new", "broken", "PROGRESS.md"].map(box.peek), [
        "40\n",
        files.notes,
        false,
        false,
        "tried\n",
      ]);
      assert.equal(box.peek("../checks"), "0 \n0 \n1 100\n1 100\n2 60\n3 60\n4 60\n5 60\n5 60\n6 40\n6 40\n");
      assert.equal(git("log", "--format=%s"), "By the model\nStart\n");
      assert.equal(subjects(git).filter((subject) => subject.startsWith("Round ")).length, 6);
      assert.equal(git("show", `${chainIn(git)}^{/^Round 2}:ms`), "90\n");

      const { instruction } = await box.round(3);
      assert.match(instruction, /Score: 60 \(time, lower is better\)\. Best: 60[^]*scored 90\. .*taken back/);
      assert.doesNotMatch(instruction, /regression/);
      assert.match((await box.round(5)).instruction, /less than 2% counts as noise[^]*scored 59\.5\. /);
      assert.match((await box.round(6)).text, /Round 2 .*score 90, taken back[^]*Round 5 .*score 40, kept/);
      assert.match(stderr, /^∞ loop #2\/6 .*check ✓ · score 90 · taken back · 3 files · took/m);
      assert.match(
        (await print(box, "/loop status")).stderr,
        /^5 +\S+ +\d+s +\$0\.20 +✓ +40\* +kept +1\s+Did 5\.$/m,
      );
      const [{ seconds: _seconds, ...result }] = box.custom("pi-loop-result");
      assert.deepEqual(result, {
        reason: "rounds",
        met: false,
        rounds: 6,
        cost: 1.2,
        passed: true,
        best: 40,
        bestRound: 5,
        doubts: [],
        blocks: [],
        notes: [],
        checkpoint: chainIn(git),
      });
    },
  );

  scenario(
    "the last round's take-back stays on the screen above the ending",
    { files, script: doing("echo 150 > ms") },
    async (box) => {
      commitAll(box);
      const terminal = await startTerminal(box);
      await terminal.type(`${FASTER} --max 1`);
      assert.match(
        await terminal.shows(/limit was reached/),
        /Round 1 was taken back: ms[^]*The loop is off/,
      );
    },
  );

  const verdict = held();
  scenario(
    "the user's edits between rounds and during the review are never taken back",
    {
      files,
      script: pair(
        doing("touch broken", "touch broken; sed -i s/one/ONE/ notes"),
        steps(say("FAIL: no"), verdict),
      ),
    },
    async (box) => {
      commitAll(box);
      const pi = await sharedPi(box);
      await pi.type(`${FASTER} --review judge --delay 1h`);
      await pi.shows(/↻/, 1);
      box.write({ between: "mine" });
      await pi.type("/loop");
      await pi.shows(/reviewing/, 2);
      box.write({ during: "mine", notes: box.peek("notes").replace("six", "SIX") });
      verdict.release(say("FAIL: no"));
      await pi.shows(/↻/, 2);
      assert.deepEqual(["broken", "between", "during", "notes"].map(box.peek), [
        false,
        "mine",
        "mine",
        files.notes.replace("six", "SIX"),
      ]);
    },
  );

  scenario(
    "after a crash in the round and one in its check, the work is taken back whole",
    { files, script: steps(bash("echo 150 > ms; touch first"), HANG, bash("touch second"), say("Done.")) },
    async (box) => {
      const git = commitAll(box);
      let pi = await startPi(box);
      await pi.type(
        `/loop Work --keep-best --check 'test $LOOP_ROUND = 0 -o -f ../go || sleep 600; test ! -f second' --max 1`,
      );
      assert.match((await box.request(2)).instruction, /One that makes a passing check fail is taken back/);
      await pi.kill();
      pi = await startPi(box, "--continue");
      await pi.shows(/checking/, 1);
      await pi.kill();
      box.write({ "../go": "", mine: "written while it was down" });
      pi = await startPi(box, "--continue");
      await pi.notice(/--max limit/);
      assert.equal(git("status", "--short"), "?? mine\n");
      assert.match(git("show", "--stat", `${chainIn(git)}^{/^Round 1}`), /first[^]*ms[^]*second/);
    },
  );

  scenario("a round that a limit cuts short is taken back", { files }, async (box) => {
    const { git, pi } = await inUnfinishedRound(box);
    await pi.type("/loop --max-time 1s");
    await pi.notice(/--max-time limit/);
    assert.deepEqual([box.peek("ms"), git("show", `${chainIn(git)}^{/^Round 2}:ms`)], ["50\n", "1\n"]);
  });

  scenario("/loop-off-now leaves the files, and says how to get the best", { files }, async (box) => {
    const { git, pi } = await inUnfinishedRound(box);
    await pi.type("/loop-off-now");
    const ending = await pi.notice(/you stopped it/);
    assert.equal(box.peek("ms"), "1\n");
    git("restore", /best version: git restore (\S+)/.exec(ending)[1], ":/ms");
    assert.equal(box.peek("ms"), "50\n");
  });
});

sideBySide("a take-back", () => {
  scenario(
    "gives a file its old mode with its old bytes",
    { files: { ...files, "run.sh": "#!/bin/sh\n" }, script: doing("echo 200 >ms; chmod 600 ms; rm run.sh") },
    async (box) => {
      commitAll(box);
      const modes = () => ["ms", "run.sh"].map((name) => statSync(join(box.project, name)).mode);
      const before = modes();
      await toldOf(box, `${FASTER} --max 1`);
      assert.deepEqual([fates(box), box.peek("ms"), modes()], [["back"], "100\n", before]);
    },
  );
});
