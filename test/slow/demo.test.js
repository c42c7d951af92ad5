import { join } from "node:path";
import { ROOT } from "../harness/sandbox.js";
import { assert, scenario, sideBySide, startCommand } from "../harness/scenario.js";
import { startTerminal } from "../harness/terminal.js";

const DEMO = join(ROOT, "demo/run.js");

sideBySide("the demo", () => {
  scenario("plays in the terminal UI, and says that it is scripted", {}, async (box) => {
    const terminal = await startTerminal(box, { command: [process.execPath, DEMO], ready: /∞ loop/ });
    assert.match(await terminal.shows(/goal is met/, 60), /models are scripted/);
    await terminal.press("C-d");
  });

  scenario("runs in print mode without a terminal", {}, async (box) => {
    const run = await startCommand(box, [DEMO], { command: process.execPath });
    assert.equal(await run.exit, 0);
    assert.match(run.stderr, /models are scripted[^]*#2.*taken back[^]*#3.*check ✓.*kept[^]*goal is met/);
  });
});
