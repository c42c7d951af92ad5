// Luck and accidents do not move the best, and a plateau is noticed.
import {
  assert,
  attention,
  bash,
  commitAll,
  doing,
  held,
  LISTENER,
  print,
  rounds,
  rows,
  say,
  scenario,
  sharedPi,
  sideBySide,
  steps,
} from "../../harness/scenario.js";

const files = { ms: "100\n" };
const loop = (check, more = "") => `/loop Work --keep-best --minimize time --check '${check}' ${more}`;
const TIME = "echo time: $(cat ms)";
/** The check's nth run does something else. */
const onRun = (n, other) =>
  `echo >> ../runs; if [ $(wc -l < ../runs) = ${n} ]; then ${other}; else ${TIME}; fi`;
const results = (box) => rows(box).map(({ score, fate }) => `${score} ${fate ?? "-"}`);

sideBySide("the best", () => {
  const cases = {
    "a round that changed no file sets no best": [
      onRun(2, "echo time: 80"),
      "--max 2",
      ["true", "echo 90 > ms"],
      ["80 -", "90 kept"],
    ],
    "under --noise, one lucky reading sets no best": [
      onRun(3, "echo time: 50"),
      "--noise 2% --max 2",
      ["echo 110 > ms", "echo 90 > ms"],
      ["110 back", "90 kept"],
    ],
    "under --noise, one slow reading blocks no gain": [
      onRun(4, "echo time: 220"),
      "--noise 2% --max 2",
      ["echo 90 > ms", "echo 80 > ms"],
      ["90 kept", "80 kept"],
    ],
    "under --noise, one lucky reading is no baseline": [
      onRun(1, "echo time: 50"),
      "--noise 2% --max 1",
      ["echo 90 > ms"],
      ["90 kept"],
    ],
    "a re-check that is red by accident erases nothing": [
      onRun(3, "false"),
      "--delay 3 --max 2",
      ["echo 60 > ms", "echo 500 > ms"],
      ["60 kept", "500 back"],
    ],
    "times are compared in the unit of the first": [
      TIME,
      "--max 2",
      ["echo 1.1 s > ms", "echo 40000 us > ms"],
      ["1100 back", "40 kept"],
      "100 ms",
    ],
    "a round without the figure is not kept over a best": [
      `${TIME} | grep [0-9]; true`,
      "--max 1",
      ["echo fast > ms"],
      ["undefined back"],
    ],
  };
  for (const [name, [check, options, ideas, expected, ms = "100"]] of Object.entries(cases)) {
    scenario(name, { files: { ms }, script: doing(...ideas) }, async (box) => {
      commitAll(box);
      const pi = await sharedPi(box);
      await pi.type(loop(check, options));
      await pi.notice(/The loop is off/, 90);
      const told = pi.notices.join("\n");
      assert.deepEqual(results(box), expected, told);
      assert.match(
        told,
        new RegExp(`^Baseline: ${ms} [^]*(?:baseline ${ms}\\n|best 100, the baseline)`, "m"),
      );
      assert.match(await pi.command("/loop status"), /^start +✓ +100$/m);
    });
  }

  scenario(
    "a round that turns the check green is kept without the figure, and so is the next",
    { files, script: doing("echo 1 > ms", "echo 0 > ms", "touch more") },
    async (box) => {
      commitAll(box);
      const pi = await sharedPi(box);
      await pi.type(
        `/loop Work --keep-best --minimize errors --max 3 --check 'grep -qx 0 ms || { echo Found $(cat ms) errors | sed "s/ 1 errors/ 1 error/"; false; }'`,
      );
      await pi.notice(/--max limit/);
      assert.deepEqual(results(box), ["1 kept", "undefined kept", "undefined kept"]);
    },
  );

  scenario(
    "without --keep-best too, a round that changed nothing moves no figure",
    { files, script: doing("true", "echo 90 > ms", "true") },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type(`/loop Work --minimize time --max 3 --check '${onRun(2, "echo time: 80")}'`);
      await pi.notice(/best 90, after round 2/);
      assert.doesNotMatch((await box.round(3)).text, /got worse|Best: 80/);
    },
  );

  for (const [what, command, idea, expected] of [
    ["the goal", "/loop Other work", "echo 1 > ms; touch red", "1 back"],
    ["the check", "/loop --check 'echo time: $(cat ms)0'", "echo 90 > ms", "900 kept"],
    [
      "the check, with a worse result,",
      "/loop --check 'echo time: $(cat ms)0'",
      "echo 110 > ms",
      "1100 back",
    ],
    ["the direction", "/loop --minimize off --maximize time", "echo 90 > ms", "90 back"],
  ]) {
    const reply = held();
    scenario(
      `a change of ${what} in mid-round ranks that round against the files before it`,
      { files, script: steps(bash(idea), reply) },
      async (box) => {
        commitAll(box);
        const pi = await sharedPi(box);
        await pi.type(loop(`${TIME}; test ! -f red`, "--max 1"));
        await box.request(2);
        await pi.type(command);
        reply.release(say("Tried."));
        await pi.notice(/--max limit/);
        assert.deepEqual(
          [results(box), box.peek("ms")],
          [[expected], expected.endsWith("kept") ? "90\n" : "100\n"],
        );
      },
    );
  }

  scenario(
    "after the user's own edit, the best is measured anew",
    { files, script: doing("echo 50 > ms", "echo 70 > ms") },
    async (box) => {
      commitAll(box);
      const pi = await sharedPi(box);
      await pi.type(loop(TIME, "--delay 1h --max 2"));
      await pi.shows(/↻/, 1);
      box.write({ ms: "80\n" });
      await pi.type("/loop");
      await pi.notice(/--max limit/);
      assert.deepEqual(results(box), ["50 kept", "70 kept"]);
    },
  );

  scenario(
    "after a take-back the instruction describes the files as they are, and asks for one attempt",
    { files, script: doing("echo 1 > ms; touch red") },
    async (box) => {
      commitAll(box);
      const pi = await sharedPi(box);
      await pi.type(loop(`${TIME}; test ! -f red`));
      const { instruction } = await box.round(2);
      assert.match(
        instruction,
        /passes \(exit 0\)[^]*> time: 100\n\nScore: 100 [^]*attempt, which is gone, failed[^]*> time: 1\n/,
      );
      assert.match(instruction, /one attempt, then end your turn, even if the goal says never to stop/);
    },
  );

  scenario(
    "a passing check without the named figure is refused, with its last lines",
    { files },
    async (box) => {
      commitAll(box);
      for (const args of [[loop("echo took 5 s")], ["--continue", "/loop"]]) {
        const { code, stderr } = await print(box, ...args);
        assert.deepEqual([code, box.requests.length], [2, 0]);
        assert.match(stderr, /gives no figure[^]*\n {2}took 5 s/);
      }
    },
  );
});

sideBySide("a plateau", () => {
  const script = rounds({
    last: 12,
    act: (n) => bash(`echo ${n === 2 ? 50 : 100 + n} > ms`),
    report: (n) => `${n}.`,
  });
  scenario("--patience ends the loop like a limit", { files, script }, async (box) => {
    commitAll(box);
    assert.equal((await print(box, "/loop Work --patience 2")).code, 2);
    const { code } = await print(box, loop(TIME, "--patience 2 --until-claimed"));
    const [{ reason, rounds: played }] = box.custom("pi-loop-result");
    assert.deepEqual([code, reason, played], [3, "plateau", 4]);
  });

  scenario(
    "ten rounds taken back call the user once, and are stuck under --unstick",
    { files, script, extensions: LISTENER },
    async (box) => {
      commitAll(box);
      const pi = await sharedPi(box);
      await pi.type(loop(TIME, "--unstick"));
      assert.doesNotMatch((await box.round(12, 120)).instruction, /stuck/);
      assert.match((await box.round(13)).instruction, /You are stuck/);
      assert.deepEqual(attention(pi), ["plateau"]);
    },
  );
});
