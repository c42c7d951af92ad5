// A stop that does not reach the loop is never a success.
import { mkdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { LONE, lone } from "../../harness/lone.js";
import { EXTENSION } from "../../harness/sandbox.js";
import {
  assert,
  commitAll,
  gitIn,
  HANG,
  print,
  say,
  scenario,
  sideBySide,
  startPi,
  startPrint,
} from "../../harness/scenario.js";

const script = (request) => (request.round ? HANG : say("Four."));
const from = (box, folder) => ({ ...box, project: join(box.project, folder) });

sideBySide("a stop", () => {
  scenario(
    "from a project that never had a loop names the one that runs, and exits 2",
    { script },
    async (box) => {
      const run = await startPrint(box, "/loop Mend the parser");
      await box.request(1);
      const other = from(box, "../other");
      mkdirSync(other.project);
      await print(other, "--no-session", "/loop Other work --max-time 1s");
      assert.match((await print(other, "/loop-off")).stderr, /already off/);

      const { code, stderr } = await print(from(box, ".."), "/loop-off-now");
      assert.deepEqual([code, run.exited], [2, false]);
      const [, session] = /nothing was stopped[^]*"Mend the parser".*\n {2}pi -p --session "(.+?)"/.exec(
        stderr,
      );
      assert.equal((await print(from(box, ".."), "--session", session, "/loop-off-now")).code, 0);
      assert.equal(await run.exit, 0);
    },
  );

  scenario(
    "from a submodule reaches the loop around it",
    { script, files: { "../library/a": "a" } },
    async (box) => {
      commitAll(from(box, "../library"));
      commitAll(box);
      gitIn(box)("-c", "protocol.file.allow=always", "submodule", "add", "-q", "../library");
      const run = await startPrint(box, "/loop Work");
      await box.request(1);
      assert.equal((await print(from(box, "library"), "/loop-off-now")).code, 0);
      assert.equal(await run.exit, 0);
    },
  );

  scenario("does not miss a loop of the lone file, running or down", { script }, async (box) => {
    await print(box, "/loop Earlier work --max-time 1s");
    const pi = await startPi(lone(box));
    await pi.type("/loop Mend the parser");
    await pi.shows(/#1/);
    const { code, stderr } = await print(box, "/loop-off");
    assert.deepEqual([code, /is still on.*index\.ts alone/.test(stderr)], [2, true], stderr);
    await pi.kill();
    assert.match((await print(box, "/loop-off")).stderr, /"Mend the parser", whose Pi is down, is now off/);
  });

  scenario("that Git Bash has turned into a path is refused", { script }, async (box) => {
    for (const [host, ...prompts] of [
      [box, "C:/Program Files/Git/loop-off"],
      [box, "D:/tools/msys64/loop", "Fix", "it"],
      [lone(box), "C:/Program Files/Git/loop Fix src/loop --max 3"],
    ]) {
      const { code, stderr } = await print(host, ...prompts);
      assert.deepEqual([code, /MSYS_NO_PATHCONV=1/.test(stderr), box.requests.length], [2, true, 0], stderr);
    }
    assert.equal((await print(box, "C:/work/loop.js is slow. Why?")).stdout, "Four.\n");
  });
});

sideBySide("a leftover copy of index.ts", () => {
  const extensions = { "old.ts": readFileSync(LONE[1], "utf8") };
  scenario("is named as the file to delete", { script, extensions, load: [] }, async (box) => {
    const path = join(box.home, "settings.json");
    box.write({
      "../agent/settings.json": JSON.stringify({ ...JSON.parse(readFileSync(path)), packages: [EXTENSION] }),
    });
    const { code, stderr } = await print(box, "/loop Work --max 1");
    assert.equal(code, 2);
    assert.match(
      stderr,
      /loaded twice, and only \S+extensions\/old\.ts runs[^]*Delete \S+extensions\/old\.ts/,
    );
  });
});
