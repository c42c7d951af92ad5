// The loop never runs outside its limits. When in doubt it stays off, and says why.
import { mkdirSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { assert, doing, print, rounds, scenario, sideBySide, startPi } from "../../harness/scenario.js";

sideBySide("limits", () => {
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
    ["working directory", 'rm -rf "$PWD"', /working directory .* is gone/],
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
