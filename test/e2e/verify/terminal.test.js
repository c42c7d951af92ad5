import { assert, bash, rounds, scenario, sideBySide } from "../../harness/scenario.js";
import { PI } from "../../harness/sandbox.js";
import { startTerminal } from "../../harness/terminal.js";

sideBySide("the terminal UI", () => {
  scenario(
    "completion, Esc during a wait, and /loop status at 80 columns",
    { script: rounds({ act: (n) => bash(`echo SCORE: ${n} > s`) }) },
    async (box) => {
      const terminal = await startTerminal(box);
      await terminal.keys("/loop Work --del");
      await terminal.shows(/--delay +pause between rounds/);
      await terminal.press("Tab");
      await terminal.type(` 10m --check "cat s" --max 50 --max-cost 5`);
      await terminal.shows(
        /^ Round 1 · \$0\.20 · \$4\.80 left of --max-cost\s+check ✓ · score 1[^]*^∞ loop ↻ \d+s/m,
      );
      await terminal.press("Escape");
      await terminal.shows(/Esc does not stop the loop/);
      await terminal.type("/loop status");
      await terminal.shows(/Goal +Work\s+Options +--check "cat s" --max 50 --max-cost 5 --delay 10m/);
      assert.equal(box.requests.length, 2);
    },
  );

  scenario(
    "each check is a line that expands, stays out of the context, and is there on reopening",
    { script: rounds({ act: (n) => bash(`touch ${n}`) }) },
    async (box) => {
      let terminal = await startTerminal(box);
      await terminal.type(
        `/loop Work --max 2 --check 'echo detail $((LOOP_ROUND + 40)); echo SCORE: $LOOP_ROUND'`,
      );
      const screen = await terminal.shows(/--max limit[^]*best 2, after round 2[^]*report: Did 2\./);
      assert.match(screen, /∞ check ✓ exit 0 · score 2 \(\+1\)/);
      assert.doesNotMatch(screen, /detail 42/);
      assert.doesNotMatch(box.requests.at(-1).text, /∞ check/);
      await terminal.close();
      terminal = await startTerminal(box, { command: [PI, ...box.load, "--continue"] });
      await terminal.shows(/∞ check ✓ exit 0 · score 2/);
      await terminal.press("C-o");
      await terminal.shows(/detail 42/);
    },
  );
});
