// With the features' regions deleted, the rest must compile and run the plain loop.
import { mkdirSync, renameSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { it } from "node:test";
import { coreAlone, typeErrors } from "../../harness/copies.js";
import { assert, fail, held, rounds, say, scenario, sideBySide, startPi } from "../../harness/scenario.js";

sideBySide("the core alone", () => {
  it("names no feature, and compiles", () => {
    const featureWords =
      /\b(?:verify|git|unstick|prepare|checkpoints?|keep-best|protect|reviewer|rescue)\b(?! your work)/i;
    assert.equal(featureWords.exec(coreAlone())?.[0], undefined);
    assert.equal(typeErrors(coreAlone()), "");
  });

  // Pi keeps what it has transpiled by the file's path, so that stays the same from run to run.
  const folder = join(tmpdir(), `pi-loop-core-${process.getuid()}`);
  mkdirSync(folder, { recursive: true });
  writeFileSync(join(folder, `${process.pid}`), coreAlone());
  renameSync(join(folder, `${process.pid}`), join(folder, "index.ts"));

  scenario(
    "retries, hands over, survives a crash, and ends",
    { load: ["-e", join(folder, "index.ts")] },
    async (box) => {
      const [work, trouble, last] = [rounds({ last: 2 }), [fail(500, "Down")], held()];
      box.model.script = (request) => trouble.shift() ?? work(request);
      let pi = await startPi(box);
      assert.match(
        await pi.command("/loop Work --until-done --max 1"),
        /Unknown option --until-done|kept as goal text/,
      );
      await pi.notice(/--max limit/);
      await pi.type("/loop Work --fresh");
      assert.match((await box.round(3)).text, /## The last rounds[^]*Did 2\./);
      await pi.kill();
      box.model.script = last;
      const sent = box.requests.length;
      pi = await startPi(box, "--continue");
      assert.equal((await box.request(sent + 1)).round, 3);
      await pi.type("/loop-off");
      last.release(say("Did 3."));
      await pi.notice(/you stopped it/);
      assert.match(await pi.command("/loop status"), /^3 .*Did 3\.$/m);
    },
  );
});
