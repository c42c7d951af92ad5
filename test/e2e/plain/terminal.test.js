import {
  assert,
  assertWaited,
  bash,
  rounds,
  scenario,
  sideBySide,
  sleep,
  steps,
} from "../../harness/scenario.js";
import { startTerminal } from "../../harness/terminal.js";

sideBySide("the terminal UI", () => {
  scenario(
    "status line, one-line instruction, Esc, a quiet keyboard, /reload and a stop",
    { script: rounds({ last: 1 }) },
    async (box) => {
      const terminal = await startTerminal(box);
      await terminal.type(`/loop Tidy the parser ${"and more ".repeat(12)}`);
      await box.round(2);
      const screen = await terminal.shows(/^ Round 2 [^]*^∞ loop\s*$/m);
      assert.match(screen, /^ ∞ loop #2 · Tidy the parser and more.*\.\.\.\s*$/m);
      assert.doesNotMatch(screen, /most valuable/);
      await terminal.press("C-o");
      await terminal.shows(/most valuable/);
      await terminal.press("C-o");

      await terminal.press("Escape");
      await terminal.shows(/\/loop-off-now does[^]*∞ loop ↻ \ds/);
      for (const key of "/relo") {
        await terminal.keys(key);
        await sleep(900);
      }
      await terminal.type("ad");
      const reloaded = { at: Date.now() };
      assert.equal(box.requests.length, 3, "no restart while the user types");
      assertWaited(reloaded, await box.request(4), 1.4, 8);
      await terminal.shows(/Reloaded/);

      const pressed = { at: Date.now() };
      await terminal.press("Escape");
      assertWaited(pressed, await box.request(5), 3);
      await terminal.type("/loop-off-now");
      assert.doesNotMatch(await terminal.shows(/you stopped it/), /^∞ loop/m);
    },
  );

  scenario(
    "a message queued behind a hung tool reaches the model, and the draft stays",
    { script: steps(bash("sleep 600")) },
    async (box) => {
      const terminal = await startTerminal(box);
      await terminal.type("/loop Work --step-timeout 5");
      await terminal.shows(/1 tool/);
      await terminal.type("Use tabs");
      await terminal.keys("half a thought");
      assert.match((await box.request(2)).text, /Use tabs/);
      assert.match(await terminal.screen(), /─\nhalf a thought *\n─/);
    },
  );
});
