// index.ts, copied alone.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { lone } from "../../harness/lone.js";
import {
  assert,
  compactions,
  CONTROLS,
  fail,
  HANG,
  held,
  print,
  rounds,
  say,
  scenario,
  sideBySide,
  startPi,
} from "../../harness/scenario.js";

sideBySide("the lone file", () => {
  scenario(
    "goes on through done, an error, Esc, an overflow, /reload and kill -9, until it is stopped",
    { extensions: CONTROLS },
    async (box) => {
      const work = rounds({ report: () => "All done.\nLOOP_DONE" });
      const trouble = {
        2: [fail(500, "Down")],
        3: [HANG],
        4: [fail(400, "prompt is too long")],
        5: [HANG, HANG],
      };
      const last = held();
      box.model.script = (request) =>
        trouble[request.round]?.shift() ?? (request.round === 6 ? last : work)(request);
      let pi = await startPi(lone(box));
      const { commands } = await pi.ask("get_commands");
      assert.deepEqual(
        commands.map(({ name }) => name).filter((name) => name.startsWith("loop")),
        ["loop", "loop-off", "loop-off-now"],
      );
      await pi.type("/loop Work");
      await box.round(3);
      await pi.esc();
      assert.match((await box.round(5)).text, /## Goal\n[^]*Goal:\nWork/);
      assert.equal(compactions(box).length, 1);
      const sent = box.requests.length;
      await pi.esc();
      await pi.type("/do-reload");
      assert.equal((await box.request(sent + 1)).round, 5);
      await pi.kill();
      pi = await startPi(lone(box), "--continue");
      await box.round(6);
      await pi.type("/loop-off");
      last.release(say("Did 6."));
      await pi.notice(/you stopped it/);
      await box.staysQuiet(2);
      assert.deepEqual(readdirSync(box.project), []);
    },
  );

  scenario(
    "refuses an option, a verb and print mode, and says how to get them",
    { script: rounds({ last: 0 }) },
    async (box) => {
      const pi = await startPi(lone(box));
      for (const typed of [
        "Work --max 3",
        "—max-cost 5 Work",
        'Fix it --check "npm test"',
        "status",
        "Stop it now!",
        "pause",
      ]) {
        assert.match(await pi.command(`/loop ${typed}`), /needs the pi-loop package[^]*pi install/, typed);
      }
      const { code, stderr } = await print(lone(box), "/loop Work");
      assert.deepEqual(
        [code, /Print mode needs the pi-loop package/.test(stderr), box.requests.length],
        [2, true, 0],
      );
      await pi.type("/loop -- Add a --max flag");
      assert.match((await box.request(1)).instruction, /Goal:\nAdd a --max flag\n/);
      assert.match(await pi.command("/loop-off-now"), /you stopped it/);
    },
  );

  scenario(
    "leaves a stored loop with options off, and its lines alone",
    { script: rounds({ last: 1 }) },
    async (box) => {
      let pi = await startPi(box);
      await pi.type("/loop Work --max 5 --fresh");
      await box.round(2);
      await pi.kill();
      const stored = readFileSync(box.sessionFiles()[0], "utf8");
      pi = await startPi(lone(box), "--continue");
      await pi.notice(/has --max, --fresh, which this copy of pi-loop does not know/);
      assert.match(await pi.command("/loop"), /does not know/);
      await box.staysQuiet(2.5);
      await pi.quit();
      assert.equal(readFileSync(box.sessionFiles()[0], "utf8"), stored);
      pi = await startPi(box, "--continue");
      await pi.shows(/∞ loop/, 2);
    },
  );

  scenario("and the package take turns at one plain loop", {}, async (box) => {
    for (const [i, copy] of [lone(box), box, lone(box), box].entries()) {
      box.model.script = rounds({ last: 2 * i + 1 });
      const pi = await startPi(copy, "--continue");
      if (i === 0) await pi.type("/loop Work");
      assert.match((await box.round(2 * i + 2)).instruction, /Goal:\nWork\n/);
      if (i === 3) assert.match(await pi.command("/loop status"), /8 since turned on[^]*^7 .*Did 7\./m);
      await pi.kill();
    }
  });
});

sideBySide("the package", () => {
  scenario(
    "leaves a stored loop off that has an option of a later version",
    { script: rounds({ last: 0 }) },
    async (box) => {
      const pi = await startPi(box);
      await pi.type("/loop Work --max 5");
      await box.round(1);
      await pi.kill();
      const [file] = box.sessionFiles();
      writeFileSync(file, readFileSync(file, "utf8").replace('{"max":5}', '{"max":5,"max-tokens":9}'));
      const { code, stderr } = await print(box, "--continue", "/loop");
      assert.deepEqual([code, /has --max-tokens, which/.test(stderr), box.requests.length], [2, true, 1]);
    },
  );
});
