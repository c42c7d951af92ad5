import {
  assert,
  print,
  rounds,
  scenario,
  sharedPi,
  sideBySide,
  startPrint,
  steps,
} from "../../harness/scenario.js";
import { PI } from "../../harness/sandbox.js";
import { startTerminal } from "../../harness/terminal.js";

const second = (box, command) => print(box, "--continue", command);

sideBySide("reports", () => {
  const report = (n) => `## Summary\n\nDone.\n- **Mended** part ${n}.`;
  scenario(
    "after a signal: a last line, a true status, and never #3/1",
    { script: rounds({ last: 2, report }) },
    async (box) => {
      const run = await startPrint(box, "/loop Work");
      await box.round(3);
      assert.equal(await run.kill("SIGTERM"), 143);
      assert.match(
        run.stderr,
        /#2 .* · Mended part 2\.\nThe loop is interrupted at round 3.*pi -p --continue \/loop\n$/,
      );
      const status = (await second(box, "/loop status")).stderr;
      assert.match(
        status,
        /^Loop +interrupted[^]*--continue[^]*^Started +.*\d\d:\d\d[^]*^2 +.*\d\d:\d\d .*Mended part 2\.$/m,
      );

      const { stderr } = await second(box, "/loop --max 1");
      assert.match(stderr, /used up already[^]*--max limit/);
      box.model.script = rounds();
      await second(box, "/loop Other work --max 1");
      assert.match((await second(box, "/loop status")).stderr, /^1 .*Mended part 1\.\n2 .*\n4 .*Did 4\.$/m);
    },
  );

  scenario(
    "a slip does not replace the goal, and a new goal says that it does",
    { script: steps() },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Mend the parser");
      assert.match(await pi.command("/loop stauts"), /Did you mean \/loop status\?/);
      assert.match(await pi.command("/loop Stpo now"), /Did you mean \/loop stop\?/);
      assert.equal(box.state().goal, "Mend the parser");
      assert.match(await pi.command("/loop -- stpo"), /Goal: stpo\nIt replaces: Mend the parser/);
    },
  );

  scenario(
    "help at 80×24 shows how to stop, and quitting says how to resume",
    { script: steps() },
    async (box) => {
      const command = ["sh", "-c", `${PI} ${box.load.join(" ")}; sleep 60`];
      const terminal = await startTerminal(box, { rows: 24, command });
      await terminal.type("/loop help");
      await terminal.shows(/\/loop-off +stop[^]*\/loop-off-now +stop/);
      await terminal.type("/loop Work");
      await box.request(1);
      await terminal.type("/quit");
      await terminal.shows(/still on\.\s+pi\s+--continue\s+will\s+resume/);
    },
  );
});
