// The loop never runs outside its limits. When in doubt it stays off, and says why.
import { mkdirSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import {
  assert,
  doing,
  isRunning,
  print,
  rounds,
  scenario,
  sideBySide,
  startPi,
  startPrint,
  until,
} from "../harness/scenario.js";

sideBySide("limits", () => {
  scenario(
    "with nothing to resume it exits 2; after Ctrl+C in the first check it resumes the goal and its limits",
    { script: rounds() },
    async (box) => {
      const { code, stderr } = await print(box, "--continue", "/loop");
      assert.deepEqual([code, box.requests.length], [2, 0]);
      assert.match(stderr, /no saved loop/);

      const run = await startPrint(
        box,
        `/loop The real goal --max 1 --check "test -f ran || { touch ran; sleep 600; }"`,
      );
      await until(() => box.peek("ran") === "");
      assert.equal(await run.kill("SIGINT"), 130);
      assert.equal((await print(box, "--continue", "/loop")).code, 0);
      assert.equal(box.requests.length, 2);
      assert.match(box.requests[0].instruction, /The real goal/);
    },
  );

  scenario(
    "a stop holds on a full disk, and says that it was not saved",
    { script: rounds({ last: 1 }) },
    async (box) => {
      const pi = await startPi(box);
      await pi.type("/loop Work --delay 3");
      await pi.shows(/↻/);
      const [file] = box.sessionFiles();
      rmSync(file);
      symlinkSync("/dev/full", file);
      assert.match(await pi.command("/loop-off-now"), /you stopped it[^]*could not be saved \(ENOSPC/);
      await box.staysQuiet(5);
      assert.equal(pi.status, undefined);
    },
  );

  for (const [what, command, cause] of [
    ["session's folder", "rm -rf .loop", /session cannot be saved \(ENOENT/],
    ["working directory", "rm -rf $PWD", /working directory .* is gone/],
  ]) {
    const args = command.includes(".loop") ? ["--session-dir", ".loop"] : [];
    scenario(`headless, a deleted ${what} exits 1`, { script: doing(command, "true") }, async (box) => {
      const { code, stderr } = await print(box, ...args, "/loop Work");
      assert.equal(code, 1, stderr);
      assert.match(stderr, cause);
      assert.ok(box.requests.length <= 2);
    });

    scenario(
      `a deleted ${what} is named once, and waited for`,
      { script: doing(command, "true") },
      async (box) => {
        const pi = await startPi(box, ...args);
        await pi.type("/loop Work");
        await pi.notice(cause);
        await box.staysQuiet(7);
        assert.equal(pi.notices.filter((text) => cause.test(text)).length, 1);
        box.model.script = rounds({ last: 2 });
        mkdirSync(join(box.project, ".loop"), { recursive: true });
        await box.round(3);
        // Pi reports the entry that it could not write itself.
        box.errors = box.errors.filter((text) => !text.startsWith("ENOENT"));
      },
    );
  }

  const daemon = "(while :; do echo log; sleep 0.05; done) & echo $! > pid";
  scenario(
    "a check is over when its own process exits, whatever a daemon prints",
    { script: rounds() },
    async (box) => {
      const { code, stderr } = await print(
        box,
        `/loop Work --until-done --check '${daemon}; test $LOOP_ROUND = 1'`,
      );
      assert.deepEqual([code, box.requests.length], [0, 2], stderr);
      await until(() => !isRunning(box.peek("pid")));

      const late = await print(
        box,
        `/loop Work --until-done --max-time 2s --check 'setsid sh -c "${daemon}"; sleep 600'`,
      );
      assert.deepEqual([late.code, box.requests.length], [3, 2]);
    },
  );

  scenario("a restart waits for the rest of --delay", { script: rounds({ last: 1 }) }, async (box) => {
    const pi = await startPi(box);
    await pi.type("/loop Work --delay 1h");
    await pi.shows(/↻ 359\ds/);
    await pi.kill();
    const resumed = await startPi(box, "--continue");
    await resumed.shows(/↻ 3[2-5]\d\ds/);
    await box.staysQuiet(3);
  });
});
