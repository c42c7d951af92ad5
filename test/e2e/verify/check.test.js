import { chmodSync, readFileSync } from "node:fs";
import { join } from "node:path";
import {
  assert,
  bash,
  HANG,
  isRunning,
  prefixBreaks,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  startPi,
  steps,
  until,
} from "../../harness/scenario.js";
import { heavy } from "../../harness/wait.js";

/** Runs a check once, before round 1, and returns that round's instruction. */
async function instructionFor(box, pi, options) {
  const next = box.requests.length + 1;
  await pi.type(`/loop Work ${options}`);
  const { instruction } = await box.request(next, 90);
  await pi.type("/loop-off-now");
  await pi.idle();
  return instruction;
}

// `timeout` moves its child into a process group of its own.
const HANGS = "sleep 600 & echo $! > child; timeout 600 sleep 600 & echo $! > grouped; wait";

async function spawned(box) {
  await until(() => box.peek("grouped"));
  const pids = [box.peek("child"), box.peek("grouped")];
  box.write({ child: "", grouped: "" });
  return pids;
}

sideBySide("the check", () => {
  scenario("only the exit code decides, and a broken check is named", { script: steps() }, async (box) => {
    const pi = await sharedPi(box);
    await pi.type(`/loop Work --check "echo FAILED" --until-done`);
    await pi.notice(/goal is met/);
    assert.equal(box.requests.length, 0);

    box.write({ "crlf.sh": "#!/bin/bash\r\nfalse\r\necho done\r\n", "norun.sh": "#!/bin/bash\n" });
    chmodSync(join(box.project, "norun.sh"), 0o644);
    for (const [check, told, warning] of [
      [
        "echo 0 failed, 12 passed; exit 1",
        /fails \(exit 1\)[^]*not an instruction:\n> 0 failed, 12 passed\n\n1\. /,
      ],
      ["kill -9 $$", /fails \(exit 137\)/],
      ["cat; read line", /fails \(exit 1\)\.\n\n1\. /],
      ["head -c 9000 /dev/urandom; false", /^[^\0]{1000,6000}$/],
      ["echo to stderr >&2; if", /fails \(exit 2\)[^]*syntax error/],
      ["no-such-program", /exit 127/, /broken.*not found/],
      ["./norun.sh", /exit 126/, /broken.*run bit/],
      ["./crlf.sh", /fails/, /broken.*crlf\.sh has CRLF/],
      ["true && bash crlf.sh", /fails/, /broken.*crlf\.sh has CRLF/],
    ]) {
      pi.notices.length = 0;
      assert.match(await instructionFor(box, pi, `--until-done --check '${check}'`), told);
      assert.equal(
        pi.notices.some((text) => (warning ?? /broken/).test(text)),
        Boolean(warning),
        check,
      );
    }
  });

  scenario(
    "no process outlives a check, its timeout, a stop or Pi's death",
    { script: steps() },
    async (box) => {
      const pi = await startPi(box);
      const gone = (pids) => until(() => !pids.some(isRunning), 10);
      await instructionFor(box, pi, `--check "${HANGS.replace("; wait", "")}"`);
      await gone(await spawned(box));

      const told = await instructionFor(box, pi, `--check "${HANGS}" --check-timeout 1 --until-done`);
      assert.match(told, /fails \(timed out after 1s\)/);
      await gone(await spawned(box));

      for (const end of [() => pi.type("/loop-off-now"), () => pi.kill()]) {
        await pi.type(`/loop Work --check "${HANGS}"`);
        const pids = await spawned(box);
        assert.ok(pids.every(isRunning));
        assert.match(pi.status, /checking…/);
        await end();
        await gone(pids);
      }
      assert.equal(box.requests.length, 2);
    },
  );

  scenario(
    "500 MB of output leaves a bounded tail, and the score before it is found",
    { script: steps() },
    async (box) => {
      const pi = await sharedPi(box);
      const check = "echo SCORE: 7; yes 0123456789abcdef | head -c 500000000; echo; echo the end; false";
      const told = await heavy(() => instructionFor(box, pi, `--check "${check}"`));
      assert.match(told, /> the end\n\nScore: 7 /);
      assert.ok(told.length < 6000);
    },
  );

  const scores = [
    "\\033[32mscore: 5\\033[0m\\r\\n",
    "SCORE: 1\\nSCORE: 9.5",
    "SCORE: -   12\\n",
    "SCORE: 87,5\\n",
  ];
  scenario(
    "scores, the best one, regressions and claims reach the next instruction and /loop status",
    {
      files: { score: "SCORE: 2" },
      script: rounds({
        last: 4,
        act: (n) => bash(`printf '${scores[n - 1]}' > score`),
        report: (n) => ["All good.\nLOOP_DONE", "**LOOP_BLOCKED** no key", "Fine.", "Fine."][n - 1],
      }),
    },
    async (box) => {
      const pi = await startPi(box);
      await pi.type(`/loop Work --check "cat score; false" --until-done --max 50 --max-cost 5`);
      const told = (await box.round(5)).instructions;
      assert.match(told[1], /Score: 5 .* Best: 5, after round 1[^]*LOOP_DONE is rejected/);
      assert.match(told[2], /Score: 9\.5 [^]*whether it still holds/);
      assert.match(told[3], /Score: -12 .* Best: 9\.5, after round 2[^]*mend the regression/);
      assert.doesNotMatch(told[4], /Score: |regression/);
      await pi.notice(/"SCORE: 87,5" is ignored/);
      assert.ok(
        pi.panels.some((lines) =>
          lines?.join("\n").startsWith("Round 3 · $0.40 · $4.60 left of --max-cost\ncheck ✗ · score 9.5 "),
        ),
      );
      assert.equal(prefixBreaks(box.requests), 0);

      const report = await pi.command("/loop status");
      for (const row of [
        /Loop +running/,
        /Goal +Work/,
        /--max 50/,
        /Rounds +5 /,
        /Productive +4 rounds/,
        /Cost +\$0\.80\/\$5/,
        /Last check +✗ exit 1/,
        /Best score +9\.5, after round 2 +▆▇█▁/,
      ]) {
        assert.match(report, row);
      }
      await pi.type("/loop-off-now");
      await pi.quit();
      const later = await startPi(box, "--continue");
      assert.match(
        await later.command("/loop stats"),
        /Loop +off[^]*\$0\.80[^]*▆▇█▁[^]*Last stop +you stopped it/,
      );
      assert.doesNotMatch(readFileSync(box.sessionFiles()[0], "utf8"), /Best score/);
    },
  );

  scenario(
    "during a slow check the user goes first, and a stale result decides nothing",
    { script: steps(say("Answer."), HANG) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type(`/loop Work --check "echo >> runs; sleep 3" --until-done`);
      await until(() => box.peek("runs"));
      await pi.esc();
      await pi.type("A question");
      assert.equal((await box.request(1)).last, "A question");
      await until(() => box.peek("runs").length === 2);
      await pi.type(`/loop --check "echo other; false"`);
      assert.match((await box.round(1)).instruction, /> other/);
      await box.staysQuiet(4);
      assert.equal(box.state().phase, "running");
    },
  );

  scenario(
    "with no check, only a real claim about the current goal ends the loop",
    {
      script: steps(
        bash("echo LOOP_DONE | tee work"),
        { thinking: "LOOP_DONE", text: "I will not say LOOP_DONE yet.\n```\nLOOP_DONE\n```" },
        async () => {
          await changeGoal();
          return say("LOOP_DONE");
        },
        say("Verified.\n- **LOOP_DONE**"),
      ),
    },
    async (box) => {
      const pi = await sharedPi(box);
      changeGoal = () => pi.type("/loop Other work");
      await pi.type("/loop Work --until-done");
      await pi.notice(/goal is met/);
      assert.equal(box.requests.length, 4);
      assert.match(box.requests[0].instruction, /final reply with LOOP_DONE/);
    },
  );
  let changeGoal;
});
