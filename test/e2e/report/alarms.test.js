import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import {
  assert,
  assertWaited,
  attention,
  bash,
  count,
  fail,
  LISTENER,
  print,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  sleep,
  startPi,
  steps,
  until,
} from "../../harness/scenario.js";
import { startTerminal } from "../../harness/terminal.js";

sideBySide("calling the user", () => {
  const gate = `export default (pi) => pi.on("tool_call", async (_event, ctx) =>
    (await ctx.ui.confirm("Allow it?", "")) ? undefined : { block: true });`;
  scenario(
    "an open dialog is no hung tool, and calls the user after 30 s",
    { extensions: { ...LISTENER, "gate.js": gate }, script: steps(bash("echo allowed"), say("One.")) },
    async (box) => {
      const pi = await sharedPi(box);
      let dialog;
      pi.onEvent = (event) =>
        (dialog ??= event.method === "confirm" ? { id: event.id, at: Date.now() } : undefined);
      await pi.type("/loop Work --step-timeout 3 --max 1");
      await pi.shows(/waiting for you/);
      await pi.notice(/^attention dialog: .*Allow it\?/, 60);
      assertWaited(dialog, { at: Date.now() }, 29.5);
      await sleep(1000);
      void pi.send("extension_ui_response", { id: dialog.id, confirmed: true });
      await pi.notice(/^attention ended/);
      assert.deepEqual(attention(pi), ["dialog", "ended"]);
      assert.equal(box.requests[1].last, "allowed\n");
    },
  );

  scenario(
    "requests that have failed for five minutes call the user once",
    { extensions: LISTENER, script: () => fail(500, "Down") },
    async (box) => {
      let pi = await startPi(box);
      await pi.type("/loop Work");
      await pi.shows(/↻/);
      assert.deepEqual(attention(pi), []);
      await pi.kill();
      // The first failure is moved five minutes into the past.
      const [file] = box.sessionFiles();
      writeFileSync(
        file,
        readFileSync(file, "utf8").replace(/(?<="timestamp":|"since":)\d{13}/g, (ms) => ms - 300_000),
      );
      pi = await startPi(box, "--continue");
      await box.request(3);
      assert.deepEqual(attention(pi), ["errors"]);
    },
  );

  scenario(
    "the terminal gets desktop notifications with no control character, and print mode none",
    { script: steps(fail(429, "\x07\x1b[31mTry again in 20 min.")) },
    async (box) => {
      const terminal = await startTerminal(box);
      await terminal.record(join(box.root, "raw"));
      await terminal.type("/loop Work --max 1");
      await terminal.shows(/usage limit holds/);
      box.model.script = rounds();
      await terminal.type("/loop");
      await terminal.shows(/--max limit/);
      const notification = "\x1b]777;notify;pi-loop;The loop is off: the --max limit was reached.\x07";
      await until(() => count(box.peek("../raw") || "", notification) === 1);
      assert.equal(count(box.peek("../raw"), "\x1b\\\x07"), 2, "tmux passes a bell on");
      const [, limit] = box.peek("../raw").split("\x1b]777;notify;pi-loop;");
      assert.match(limit.split("\x07")[0], /^A usage limit\P{Cc}*Try again in 20 min\P{Cc}*$/u);
      const { stdout, stderr } = await print(box, "/loop Work --max 1");
      assert.ok(!(stdout + stderr).includes("\x1b"));
    },
  );
});
