// A stop that exits 0 leaves no loop of the project that will make another request.
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import {
  assert,
  commitAll,
  HANG,
  print,
  rounds,
  scenario,
  sharedPi,
  sideBySide,
  startPi,
  startPrint,
  until,
} from "../../harness/scenario.js";

const script = () => HANG;
function folder(box, path) {
  mkdirSync(join(box.project, path), { recursive: true });
  return { ...box, project: join(box.project, path) };
}

sideBySide("a stop", () => {
  for (const git of [true, false]) {
    scenario(
      `reaches the loop from a folder below it, ${git ? "with" : "without"} git`,
      { script },
      async (box) => {
        if (git) commitAll(box);
        const run = await startPrint(git ? folder(box, "lib") : box, "/loop Work");
        await box.request(1);
        assert.deepEqual([(await print(folder(box, "src"), "/loop-off-now")).code, await run.exit], [0, 0]);
      },
    );
  }

  scenario(
    "reaches a loop that began before the uptime says that the machine did",
    { script },
    async (box) => {
      box.write({ "../early.cjs": "const now = Date.now; Date.now = () => now() - 3e10;" });
      const early = { ...box, env: { ...box.env, NODE_OPTIONS: `--require ${box.root}/early.cjs` } };
      const run = await startPrint(early, "/loop Work");
      await box.request(1);
      assert.match((await print(box, "--continue", "/loop")).stderr, /another Pi is running it/);
      assert.deepEqual([(await print(box, "/loop-off-now")).code, await run.exit], [0, 0]);
    },
  );

  scenario(
    "holds for a loop whose Pi is down, also against a supervisor's restart",
    { script },
    async (box) => {
      const start = ["--session-dir", ".loop", "--continue", "/loop Work --max 5"];
      const run = await startPrint(box, ...start);
      await box.request(1);
      await run.kill();
      const stop = await print(box, "/loop-off");
      assert.deepEqual([stop.code, /whose Pi is down, is now off/.test(stop.stderr)], [0, true]);
      const restart = await print(box, ...start);
      assert.deepEqual([restart.code, /stays off/.test(restart.stderr), box.requests.length], [0, true, 1]);
      await startPrint(box, ...start);
      await box.request(2);
    },
  );

  scenario("finds such a loop after a reboot, which makes its pid another's", { script }, async (box) => {
    const pi = await startPi(box);
    await pi.type("/loop Work");
    await box.request(1);
    const [file] = box.sessionFiles();
    const book = join(box.home, "sessions/pi-loop");
    for (const path of [file, ...readdirSync(book).map((name) => join(book, name))])
      writeFileSync(path, readFileSync(path, "utf8").replace(/"boot":"[^"]*"/g, '"boot":"earlier"'));
    assert.match((await print(box, "/loop-off")).stderr, /whose Pi is down, is now off/);
    await pi.kill();
    await startPi(box, "--session", file);
    await box.staysQuiet(2.5);
    assert.equal(box.state(file).phase, "off");
  });

  scenario("ends --prepare in another Pi", { script }, async (box) => {
    const run = await startPrint(box, "/loop Work --prepare");
    await box.request(1);
    assert.deepEqual([(await print(box, "/loop-off")).code, await run.exit], [0, 1]);
  });

  scenario("leaves another project's loop of the same session id alone", { script }, async (box) => {
    const other = folder(box, "../other");
    const runs = [await startPrint(box, "--session-id", "nightly", "/loop One")];
    await box.request(1);
    runs.push(await startPrint(other, "--session-id", "nightly", "/loop Two"));
    await box.request(2);
    assert.deepEqual(
      [(await print(box, "/loop-off-now")).code, await runs[0].exit, runs[1].exited],
      [0, 0, false],
    );
  });
});

sideBySide("no loop that was not asked for", () => {
  scenario(
    "a headless /loop names the paused one, and nothing goes to the model",
    { script: rounds() },
    async (box) => {
      const run = await startPrint(box, "/loop Work --delay 1h");
      await until(() => run.stderr.includes("Did 1"));
      await print(box, "/loop pause");
      await run.exit;
      for (const [args, answer] of [
        [["/loop resume"], /"Work" \(paused\)\n {2}pi -p --session \S+ \/loop\n/],
        [["--continue", "/loop", "status"], /quotes: pi -p "\/loop status"/],
        [["/loop-stop"], /no \/loop-stop\. Did you mean \/loop-off /],
      ]) {
        const { code, stderr } = await print(box, ...args);
        assert.match(stderr, answer);
        assert.deepEqual([code, box.requests.length], [2, 2]);
      }
    },
  );

  scenario("another session says what has become of the loop", { script }, async (box) => {
    const pi = await sharedPi(box);
    await pi.type("/loop Work");
    await box.request(1);
    const { sessionId } = await pi.ask("get_state");
    await pi.ask("new_session");
    assert.match(
      await pi.notice(/interrupted at round 1, and still on/),
      new RegExp(`/resume.*--session ${sessionId}`),
    );
  });
});
