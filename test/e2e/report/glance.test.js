// The panel during the night, and an ending that fits one screen whatever the night was like.
import {
  assert,
  bash,
  commitAll,
  count,
  doing,
  isRunning,
  print,
  rounds,
  runToEnd,
  say,
  scenario,
  sharedPi,
  sideBySide,
  sleep,
  until,
} from "../../harness/scenario.js";

sideBySide("the panel", () => {
  scenario(
    "has the round, the results and the report, rests while nothing changes, and goes at the ending",
    { files: { "TODO.md": "- [ ] a\n- [ ] b\n" }, script: doing("sed -i '1s/ ]/x]/' TODO.md; touch work") },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type(
        '/loop Do TODO.md --check "echo SCORE: $(ls | wc -l)" --until-claimed --delay 1h --max 9 --max-cost 0.5',
      );
      await pi.shows(/↻/, 1);
      assert.deepEqual(pi.panel, [
        "Round 1 · $0.20 · $0.30 left of --max-cost",
        "check ✓ · 1 of 2 boxes ticked · score 2 ▁█",
        "Last round: Did 1.",
      ]);
      assert.match(pi.status, /^∞ loop ↻ \d+s$/);
      const drawn = pi.panels.length;
      await sleep(1500);
      assert.equal(pi.panels.length, drawn);
      await runToEnd(box, pi, "/loop-off");
      await until(() => pi.panel === undefined);
    },
  );
});

sideBySide("the ending", () => {
  const old = Object.fromEntries(Array.from({ length: 30 }, (_, i) => [`f${i}`, "1\n"]));
  for (const [how, prepare] of [
    ["with git", commitAll],
    ["without git", () => {}],
  ]) {
    scenario(
      `has the largest change first, ${how}`,
      { files: { ...old, z: "1\n" }, script: doing("for f in f*; do echo 2 >> $f; done; seq 2 778 >> z") },
      async (box) => {
        prepare(box);
        box.write({ z: "mine\n" });
        const { text } = await runToEnd(box, await sharedPi(box), "/loop Work --max 1");
        assert.match(text, /\nChanged: z \+777, f0 \+1, .*, and 19 more\n/);
      },
    );
  }

  scenario(
    "names the processes that the model has left, and leaves them",
    { script: rounds({ act: () => bash("sleep 300 >/dev/null 2>&1 & echo $! >> ../pids") }) },
    async (box) => {
      const { text } = await runToEnd(box, await sharedPi(box), "/loop Work --max 2");
      const pids = box.peek("../pids").trim().split("\n");
      box.cleanups.push(() => pids.forEach((pid) => process.kill(Number(pid))));
      assert.match(
        text,
        new RegExp(`still run: (${pids.join(" ")}|${pids.toReversed().join(" ")}) \\(sleep 300\\)`),
      );
      assert.ok(pids.every(isRunning));
    },
  );

  const notes = (n) =>
    Array.from({ length: 40 }, (_, i) => `LOOP_NOTE: Finding ${n}.${i} ${"is long ".repeat(40)}`).join("\n");
  scenario(
    "has a few of many notes; the result and /loop status all have all",
    { script: rounds({ report: notes }) },
    async (box) => {
      const pi = await sharedPi(box);
      const { text, notes: kept } = await runToEnd(box, pi, "/loop Work --max 12 --fresh");
      assert.deepEqual(
        [kept.length, text.length < 24 * 78, /of 480; \/loop status all/.test(text)],
        [480, true, true],
      );
      const [some, all] = [await pi.command("/loop status"), await pi.command("/loop status all")];
      assert.deepEqual(
        [count(some, "- Round "), count(all, "- Round "), /^1 /m.test(some), /^1 /m.test(all)],
        [10, 480, false, true],
      );
      box.model.script = () => say("Yes.");
      await pi.type("Did it work?");
      assert.ok((await until(() => box.requests.find(({ last }) => last === "Did it work?"))).size < 30_000);
    },
  );

  scenario(
    "marks the report of a round that was taken back, also on stdout",
    { script: doing("touch bad") },
    async (box) => {
      commitAll(box);
      const { stdout } = await print(box, '/loop Work --check "test ! -f bad" --keep-best --max 1');
      assert.match(stdout, /^\[Round 1 was taken back, .*\]\nDid 1\.\n$/);
    },
  );
});

sideBySide("a round that only keeps its progress file", () => {
  for (const [how, command] of [
    ["alone", (n) => `echo "Waiting ${n}" >> PROGRESS.md`],
    ["after a look", (n) => `echo pending; echo ${n} >> PROGRESS.md`],
  ]) {
    scenario(`is idle: ${how}`, { script: rounds({ act: (n) => bash(command(n)) }) }, async (box) => {
      await (await sharedPi(box)).type("/loop Work");
      assert.match((await box.round(5)).instruction, /did nothing new/);
    });
  }
});
