import { chmodSync, existsSync, mkdirSync } from "node:fs";
import {
  assert,
  bash,
  held,
  print,
  rounds,
  say,
  scenario,
  sideBySide,
  startPi,
  startPrint,
  steps,
  until,
} from "../../harness/scenario.js";

const second = (box, command) => print(box, "--continue", command);

sideBySide("from a second Pi", () => {
  const reply = held();
  scenario(
    "/loop-off lets the round finish, and both exit 0",
    { script: steps(bash("true"), reply) },
    async (box) => {
      const run = await startPrint(box, "/loop Work");
      await box.request(2);
      assert.equal((await second(box, "/loop Other work")).code, 2);
      const { code, stderr } = await second(box, "/loop-off");
      assert.deepEqual([code, run.exited], [0, false], stderr);
      reply.release(say("One."));
      assert.equal(await run.exit, 0);
      assert.match(run.stderr, /#1 .*One\.\nThe loop is off: you stopped it/);
      assert.equal(existsSync(`${box.sessionFiles()[0]}.inbox`), false);
    },
  );

  scenario(
    "/loop pause holds it, and /loop-off-now aborts it",
    { script: rounds({ last: 1 }) },
    async (box) => {
      const [pi, other] = [await startPi(box), () => startPi(box, "--continue")];
      await pi.type("/loop Work --delay 1h");
      await pi.shows(/↻/);
      const remote = await other();
      await remote.type("/loop pause");
      await pi.shows(/paused/);
      await pi.type("/loop");
      const stream = await box.round(2);
      await remote.type("/loop-off-now");
      await pi.notice(/you stopped it/, 3);
      await until(() => stream.closedAt);
    },
  );

  scenario(
    "/loop-tell reaches the model, and is there ten handovers later",
    { script: rounds() },
    async (box) => {
      await startPrint(box, "/loop Work --fresh --delay 0.3");
      await box.round(1);
      const text = `leave the "lexer" alone --max 1 $(exit)`;
      assert.equal((await second(box, `/loop-tell ${text}`)).code, 0);
      await until(() => box.requests.find(({ last }) => last === text));
      // The message may come just after a handover, in a request that has no round.
      const latest = box.requests.findLast(({ round }) => round).round;
      assert.ok((await box.round(latest + 11)).text.includes(`- ${text}`));
    },
  );

  scenario(
    "a plain prompt is answered, with a warning",
    { script: steps(bash("sleep 3600"), say("Four.")) },
    async (box) => {
      await startPrint(box, "/loop Work");
      await box.request(1);
      const { code, stdout, stderr } = await second(box, "What is 2 + 2?");
      assert.deepEqual([code, stdout], [0, "Four.\n"]);
      assert.match(stderr, /does not see this.*\/loop-tell/);
    },
  );

  scenario(
    "a message for a loop that has died never reaches a later one",
    { script: steps() },
    async (box) => {
      let pi = await startPi(box);
      await pi.type("/loop Work");
      await box.request(1);
      const sender = await startPi(box, "--continue");
      const inbox = `${box.sessionFiles()[0]}.inbox`;
      pi.child.kill("SIGSTOP");
      void sender.send("prompt", { message: "/loop-off-now" });
      await until(() => existsSync(inbox));
      await Promise.all([sender.kill(), pi.kill()]);
      assert.equal((await second(box, "/loop-tell Hello")).code, 2);
      pi = await startPi(box, "--continue");
      await box.request(2);
      await box.staysQuiet(1);
      assert.equal(box.state().phase, "running");
    },
  );

  scenario("a channel that others can write to is not used", { script: steps() }, async (box) => {
    const run = await startPrint(box, "/loop Work");
    await box.request(1);
    const inbox = `${box.sessionFiles()[0]}.inbox`;
    mkdirSync(inbox);
    chmodSync(inbox, 0o777);
    const { code, stderr } = await second(box, "/loop-off-now");
    assert.deepEqual([code, run.exited], [1, false]);
    assert.match(stderr, /not yours alone/);
  });
});
