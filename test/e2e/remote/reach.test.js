// A Pi on another session reaches the loops of its folder.
import { readFileSync, writeFileSync } from "node:fs";
import {
  assert,
  HANG,
  print,
  rounds,
  say,
  scenario,
  sideBySide,
  startPi,
  startPrint,
  until,
} from "../../harness/scenario.js";

const script = (request) => (request.round ? HANG : say("Four."));

sideBySide("from any shell in the folder", () => {
  scenario(
    "the one running loop gets the command, also after an unrelated prompt",
    { script },
    async (box) => {
      const run = await startPrint(box, "/loop Mend the parser");
      await box.request(1);
      await print(box, "What is 2 + 2?");

      const other = await startPi(box, "--continue");
      assert.match(
        await other.command("/loop status"),
        /"Mend the parser" \(running[^]*running, in another Pi/,
      );
      assert.match(await other.command("/loop-tell Please stop."), /has your message.*\/loop-off does/);
      await print(box, "And 3 + 1?");
      const { code, stderr } = await print(box, "--continue", "/loop-off-now");
      assert.deepEqual([code, await run.exit], [0, 0]);
      assert.match(stderr, new RegExp(`Mend the parser[^]*process ${run.pid} stops at once`));
      assert.match(run.stderr, /Not delivered to the model: Please stop\./);

      assert.match(
        await other.command("/loop status"),
        /latest one of this folder: "Mend the parser" \(off\)[^]*you stopped it/,
      );
      assert.match(
        await other.command("/loop-off"),
        /No loop runs in this folder[^]*Mend the parser[^]*already off/,
      );
    },
  );

  scenario("of several, none is guessed, and each session names the others", { script }, async (box) => {
    const first = await startPi(box);
    await first.type("/loop First goal");
    const second = await startPi(box, "--session-dir", "../my sessions");
    assert.match(
      await second.command("/loop Second goal"),
      /loop is on[^]*Also in this folder:\n"First goal"/,
    );
    await box.request(2);
    const { code, stderr } = await print(box, "/loop-off-now");
    assert.equal(code, 2);
    assert.match(stderr, /"Second goal" \(running.*\n {2}pi -p --session ".*my sessions.*" "\/loop off-now"/);
    const [, id] = /"First goal".*\n {2}pi -p --session (\S+)/.exec(stderr);
    assert.deepEqual([first.status, second.status], ["∞ loop", "∞ loop"]);

    const chosen = await print(box, "--session", id, "/loop off-now");
    assert.match(chosen.stderr, /stops at once[^]*Second goal/);
    assert.equal(chosen.code, 2);
    await first.notice(/you stopped it/);
    assert.match(await first.command("/loop-off"), /already off[^]*"Second goal" \(running/);
    assert.equal(second.status, "∞ loop");
  });

  scenario(
    "a loop without a session, or with a damaged one, hears a stop",
    { script: rounds() },
    async (box) => {
      const unsaved = await startPrint(box, "--no-session", "/loop Work --delay 1h");
      await until(() => unsaved.stderr.includes("Did 1"));
      const other = await startPi(box);
      await other.type("/loop-off");
      assert.equal(await unsaved.exit, 0);

      await other.type("/loop Work --delay 1h");
      await other.shows(/↻/);
      const [file] = box.sessionFiles();
      writeFileSync(file, readFileSync(file, "utf8").replaceAll('"pid":', '"pid":"x","was":'));
      assert.match((await print(box, "--continue", "/loop-off")).stderr, /loop in process \d+ stops/);
      await other.notice(/you stopped it/);
    },
  );
});
