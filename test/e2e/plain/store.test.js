import { appendFileSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { ROOT } from "../../harness/sandbox.js";
import {
  assert,
  assertWaited,
  bash,
  CONTROLS,
  count,
  fail,
  HANG,
  prefixBreaks,
  print,
  rounds,
  say,
  scenario,
  sideBySide,
  startPi,
  steps,
  until,
  WATCHDOG,
} from "../../harness/scenario.js";

/** Writes a session that holds one question and these state entries. */
function storeSession(box, states) {
  const timestamp = new Date().toISOString();
  const entries = [
    { type: "message", message: { role: "user", content: "An old question", timestamp: Date.now() } },
    ...states.map((data) => ({ type: "custom", customType: "pi-loop-state", data })),
  ].map((entry, i) => ({ ...entry, id: `e${i}`, parentId: i ? `e${i - 1}` : null, timestamp }));
  const header = { type: "session", version: 3, id: "stored", timestamp, cwd: box.project };
  const file = join(box.home, "stored", "session.jsonl");
  mkdirSync(dirname(file), { recursive: true });
  writeFileSync(file, [header, ...entries].map((entry) => `${JSON.stringify(entry)}\n`).join(""));
  return file;
}

sideBySide("state", () => {
  scenario(
    "the loop comes back after kill -9 before the first reply, in a tool call, and after a quit",
    { script: steps(HANG, bash("true"), say("One."), bash("sleep 5"), HANG) },
    async (box) => {
      let pi = await startPi(box);
      await pi.type("/loop Mend the parser");
      await box.request(1);
      await pi.kill();
      appendFileSync(box.sessionFiles()[0], '{"type":"custom","customType":"pi-loop-state","data":{"pha');

      pi = await startPi(box, "--continue");
      await pi.shows(/· 1 tool/, 2);
      await pi.kill();

      pi = await startPi(box, "--continue");
      await box.request(5);
      await pi.quit();

      pi = await startPi(box, "--continue");
      await box.request(6);
      assert.deepEqual(
        box.requests.map(({ round }) => round),
        [1, 1, 1, 2, 2, 2],
      );
      assert.ok(box.requests.every(({ instruction }) => instruction.includes("Mend the parser")));
      assert.equal(prefixBreaks(box.requests.slice(1)), 0);
    },
  );

  scenario(
    "/reload during a backoff leaves one loop and no old timer",
    { extensions: CONTROLS, script: steps(fail(500, "Down")) },
    async (box) => {
      const pi = await startPi(box);
      await pi.type("/loop Work");
      await pi.shows(/↻/);
      await pi.type("/do-reload");
      assertWaited({ at: Date.now() }, await box.request(2), 1, 3);
      assert.deepEqual(box.requests[1].messages, box.requests[0].messages);
      await box.staysQuiet(WATCHDOG + 1);
      assert.equal(pi.status, "∞ loop");
      assert.ok(!pi.notices.some((text) => text.includes("loaded twice")));
    },
  );

  scenario(
    "going back with /tree never revives a stopped loop",
    { extensions: CONTROLS, script: rounds({ last: 2 }) },
    async (box) => {
      let pi = await startPi(box);
      await pi.type("/loop Work");
      await box.round(3);
      await pi.type("/loop-off-now");
      await pi.idle();
      const target = box.entries().find(({ message }) => message?.stopReason === "stop");
      await pi.type(`/do-tree ${target.id}`);
      await pi.ask("set_session_name", { name: "moves the stored leaf to this branch" });
      await box.staysQuiet(2);
      await pi.quit();
      pi = await startPi(box, "--continue");
      await box.staysQuiet(3);
      await pi.type("/loop");
      await box.round(4);
    },
  );

  scenario("a fork, a new session and a second Pi stay off", { script: rounds({ last: 1 }) }, async (box) => {
    const pi = await startPi(box);
    await pi.type("/loop Work");
    await box.round(2);
    const [file] = box.sessionFiles();
    const stored = readFileSync(file, "utf8");

    const second = await startPi(box, "--continue");
    await second.notice(/another Pi is running it/);
    for (const command of ["/loop", "/loop Other", "/loop --max 1"]) {
      assert.match(await second.command(command), new RegExp(`process ${pi.pid}\\b`), command);
    }
    assert.match(
      await second.command("/loop status"),
      new RegExp(`running, in another Pi \\(process ${pi.pid}`),
    );
    const cron = await print(box, "--continue", "/loop");
    assert.deepEqual([cron.code, count(cron.stderr, `process ${pi.pid}`), box.requests.length], [2, 1, 3]);
    await box.staysQuiet(2.5);
    await second.quit();
    assert.equal(readFileSync(file, "utf8"), stored);

    await pi.ask("clone");
    await pi.notice(/is a fork/);
    await box.staysQuiet(2.5);
    await pi.type("/loop");
    await box.round(3);

    await pi.ask("new_session");
    await box.staysQuiet(2.5);
    assert.equal(pi.status, undefined);

    // The first Pi lives on but has left the session, so its loop is free to resume.
    await startPi(box, "--session", file);
    assert.equal((await box.request(5)).round, 2);
  });

  const minimal = { phase: "running", goal: "The stored goal", iteration: 7 };
  const damaged = [null, "text", [], { iteration: -1 }, { options: { max: "ten" } }, { v: 2, phase: "off" }];
  // This process is alive, but it was not born when the stored owner was.
  const owner = { session: "stored", pid: process.pid, birth: "1", since: Date.now() };
  scenario(
    "after a record that cannot be read, only a new goal turns the loop on",
    { script: steps() },
    async (box) => {
      const pi = await startPi(box);
      for (const record of damaged) {
        pi.notices.length = 0;
        await pi.ask("switch_session", {
          sessionPath: storeSession(box, [minimal, record, { iteration: 8 }]),
        });
        await pi.notice(/stays off until you give it a goal/);
        assert.match(await pi.command("/loop"), /stays off until/);
      }
      await box.staysQuiet(2.5);
      assert.equal(box.requests.length, 0);
      await pi.type("/loop A new goal --max 5");
      await box.round(9);
      await pi.kill();
      await startPi(box, "--session", box.sessionFiles().at(-1));
      assert.match((await box.request(2)).instruction, /^Loop round 9\. Goal:\nA new goal/);
    },
  );

  scenario("a minimal entry resumes, and a reused pid holds nothing", { script: steps() }, async (box) => {
    await startPi(box, "--session", storeSession(box, [minimal, { owner }]));
    const { instruction, text } = await box.round(8);
    assert.match(instruction, /The stored goal/);
    assert.match(text, /An old question/);
  });

  scenario(
    "a restored 'stopping', or a loop whose goal is lost, is off",
    { script: steps() },
    async (box) => {
      const pi = await startPi(box, "--session", storeSession(box, [{ ...minimal, phase: "stopping" }]));
      await box.staysQuiet(2.5);
      assert.equal(box.state().phase, "off");
      await pi.ask("new_session");
      await pi.ask("switch_session", {
        sessionPath: storeSession(box, [{ phase: "running", iteration: 3 }]),
      });
      await pi.notice(/goal could not be read/);
      await box.staysQuiet(2.5);
    },
  );

  const copy = readFileSync(join(ROOT, "index.ts"), "utf8");
  scenario(
    "a rival /loop and a second copy of pi-loop are named, and one loop runs",
    {
      extensions: {
        "rival.js": `export default (pi) => pi.registerCommand("loop", { handler: async () => {} });`,
        "copy.ts": copy,
      },
      script: rounds({ last: 2 }),
    },
    async (box) => {
      const pi = await startPi(box);
      assert.match(await pi.notice(/also claims \/loop/), /\/loop:2 \(.*rival\.js\)/);
      await pi.notice(/loaded twice/);
      await pi.type("/loop:1 Work");
      assert.equal((await box.round(3)).instructions.length, 3);
      await until(() => box.requests.length === 5);
    },
  );
});
