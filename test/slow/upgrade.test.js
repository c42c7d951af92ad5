// Runs release 0.3.0 from git's history, and has this copy take over what it has stored.
import { execFileSync, spawnSync } from "node:child_process";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, before, describe } from "node:test";
import { ROOT } from "../harness/sandbox.js";
import {
  assert,
  bash,
  commitAll,
  doing,
  HANG,
  print,
  say,
  scenario,
  startPi,
  steps,
  until,
} from "../harness/scenario.js";

const RELEASE = "804291c";
const skip =
  spawnSync("git", ["cat-file", "-e", RELEASE], { cwd: ROOT }).status !== 0 && "This clone has no history.";
const folder = mkdtempSync(join(tmpdir(), "pi-loop-release-"));
const old = (box) => ({ ...box, load: ["-e", folder], errors: (box.errors ??= []) });

const files = { ms: "100\n", notes: "1\n", "test/run": "#!/bin/sh\ngrep -qx 5 ms\n" };
const FASTER = '/loop Work --check "echo time: $(cat ms)" --minimize time --keep-best --max 3';

void describe("what 0.3.0 has stored", { concurrency: true, skip }, () => {
  before(() =>
    execFileSync(
      "sh",
      ["-c", `git archive ${RELEASE} index.ts features package.json | tar -xC "$0"`, folder],
      { cwd: ROOT },
    ),
  );
  after(() => rmSync(folder, { recursive: true }));

  for (const [when, wait] of [
    ["between two calls", ""],
    ["in a call", "; touch ../waits; sleep 5"],
  ]) {
    scenario(
      `a round that was killed ${when} is taken back, and the branch is extended`,
      { files },
      async (box) => {
        const git = commitAll(box);
        box.model.script = steps(
          bash("echo 60 > ms"),
          say("Faster."),
          bash(`echo 90 > ms; touch extra${wait}`),
          HANG,
        );
        const pi = await startPi(old(box));
        await pi.type(FASTER);
        await (wait ? until(() => box.peek("../waits") === "") : box.request(4));
        await pi.type("/loop-branch night");
        await pi.kill();
        if (!wait) box.write({ notes: "mine\n" });
        box.model.script = steps(say("Slower."), bash("echo 50 > ms"), say("Fastest."));
        const { code, stderr } = await print(box, "--continue", "/loop");
        assert.deepEqual(
          [code, box.peek("ms"), box.peek("extra"), box.peek("notes")],
          [0, "50\n", false, wait ? "1\n" : "mine\n"],
          stderr,
        );
        assert.doesNotMatch(stderr, /damaged|No file has changed/);
        await print(box, "--continue", "/loop-branch night");
        assert.equal(git("log", "--format=%s", "main..night"), "Fastest.\nFaster.\n");
      },
    );
  }

  scenario(
    "a doubt about a changed test stays, and --allow accepts it",
    { files, script: doing("sed -i s/5/100/ test/run", "true", "true") },
    async (box) => {
      commitAll(box);
      assert.equal((await print(old(box), "/loop Work --check test/run --until-done")).code, 3);
      const { code, stderr } = await print(box, "--continue", "/loop");
      assert.deepEqual([code, /passes only with the changes to test\/run/.test(stderr)], [3, true], stderr);
      assert.equal((await print(box, "--continue", "/loop --allow test/run")).code, 0);
    },
  );

  scenario("a test that was weakened in the call of a crash is still tried", { files }, async (box) => {
    commitAll(box);
    box.model.script = steps(bash("sed -i s/5/100/ test/run; touch ../waits; sleep 5"));
    const pi = await startPi(old(box));
    await pi.type("/loop Work --check test/run --until-done");
    await until(() => box.peek("../waits") === "");
    await pi.kill();
    box.model.script = () => say("It is right.");
    assert.equal((await print(box, "--continue", "/loop")).code, 3);
  });
});
