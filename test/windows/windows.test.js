// The loop on Windows, with no git and no bash. `npm run test:windows` runs this under Wine.
import { appendFileSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { before, describe } from "node:test";
import { LONE } from "../harness/lone.js";
import { EXTENSION, PI } from "../harness/sandbox.js";
import {
  assert,
  fail,
  print,
  rounds,
  say,
  scenario,
  startCommand,
  startPi,
  startPrint,
  steps,
  until,
  write,
} from "../harness/scenario.js";
import { START } from "../harness/wait.js";

const writing = (last) => rounds({ last, act: (round) => write(`work/${round}.txt`, `${round}`) });

async function finished(started) {
  const run = await started;
  await until(() => run.exited, START);
  return { code: await run.exit, stderr: run.stderr };
}

/** Runs a line as if it were pasted into cmd.exe, with `pi` on the path. */
function pasteIntoCmd(box, line) {
  const load = box.load.map((word) => `"${word}"`).join(" ");
  box.write({
    "../bin/pi.cmd": `@"${process.execPath}" "${PI}" ${load} %*\r\n`,
    "../bin/pasted.cmd": `@${line}\r\n`,
  });
  const env = { ...box.env, PATH: `${join(box.root, "bin")};${box.env.PATH}` };
  return finished(startCommand({ ...box, env }, ["/c", "pasted.cmd"], { command: "cmd.exe" }));
}

/** Makes the session and the address say that the killed Pi had the pid of a process that is alive. */
function reusePid(box, pid) {
  for (const file of [...box.sessionFiles(), ...addressFiles(box)])
    writeFileSync(file, readFileSync(file, "utf8").replaceAll(`"pid":${pid},`, `"pid":${process.pid},`));
}

function addressFiles(box) {
  const folder = join(box.home, "sessions/pi-loop");
  return readdirSync(folder).map((name) => join(folder, name));
}

/** A check needs bash, which Wine lacks. So this command swaps a file as a trial does, for so many seconds. */
const SWAP = {
  "swap.ts": `import { whileSwapped } from ${JSON.stringify(join(EXTENSION, "features/verify/swap.ts"))};
    import { writeFileSync } from "node:fs";
    import { join } from "node:path";
    export default (pi) => pi.registerCommand("swap", { handler: (seconds, ctx) => {
      const replacements = [{ file: join(ctx.cwd, "test/a"), copy: join(ctx.cwd, "../old") }, { file: join(ctx.cwd, "new") }];
      return whileSwapped({ ctx }, { root: ctx.cwd, replacements, signal: new AbortController().signal }, () => {
        writeFileSync(join(ctx.cwd, "../swapped"), seconds);
        return new Promise((done) => setTimeout(done, seconds * 1000));
      });
    } });`,
};

void describe("on Windows", () => {
  before(() => assert.equal(process.platform, "win32"));

  scenario(
    "a swap is undone, is left alone while its Pi lives, and is undone by the next Pi after a kill",
    { files: { "test/a": "new", new: "new", "../old": "old" }, extensions: SWAP },
    async (box) => {
      const seen = () => ["test/a", "new"].map(box.peek);
      const pi = await startPi(box);
      await pi.type("/swap 0");
      assert.deepEqual(seen(), ["new", "new"]);
      void pi.send("prompt", { message: "/swap 600" });
      await until(() => box.peek("../swapped") === "600");
      await print(box, "/loop help");
      assert.deepEqual(seen(), ["old", false]);
      await pi.kill();
      assert.match((await print(box, "/loop help")).stderr, /A Pi was killed while it tried your tests/);
      assert.deepEqual(seen(), ["new", "new"]);
    },
  );

  for (const [name, load] of [["a plain loop"], ["the lone file", LONE]]) {
    scenario(`${name} goes on until it is stopped`, { script: writing(3), load }, async (box) => {
      const pi = await startPi(box);
      await pi.type("/loop Work");
      await box.round(4);
      await pi.type("/loop-off-now");
      await pi.notice(/The loop is off: you stopped it/);
      await box.staysQuiet(2);
      assert.deepEqual(readdirSync(join(box.project, "work")), ["1.txt", "2.txt", "3.txt"]);
    });

    scenario(
      `${name} is left to its live Pi, and resumes after a kill even if the pid is in use again`,
      { script: writing(1), load },
      async (box) => {
        const first = await startPi(box);
        await first.type("/loop Work");
        await box.round(2);
        const second = await startPi(box, "--continue");
        await second.notice(/another Pi is running it/);
        await second.quit();
        await first.kill();
        reusePid(box, first.pid);
        appendFileSync(box.sessionFiles()[0], '{"torn');
        box.model.script = writing(2);
        await startPi(box, "--continue");
        await box.round(3);
        assert.equal(box.peek("work/2.txt"), "2");
      },
    );
  }

  scenario(
    "a stop from another process arrives, in whatever case the folder is typed",
    { script: writing(1) },
    async (box) => {
      const loop = await startPrint(box, "/loop Work");
      await box.round(2);
      const cwd = box.project.toLowerCase();
      assert.notEqual(cwd, box.project);
      const stop = await finished(startCommand(box, ["-p", ...box.load, "/loop-off-now"], { cwd }));
      assert.match(stop.stderr, /The loop in process \d+ stops at once/);
      assert.deepEqual([stop.code, (await finished(loop)).code], [0, 0]);
      assert.match(loop.stderr, /you stopped it/);
    },
  );

  scenario("a printed command can be pasted into cmd.exe", { script: writing(1) }, async (box) => {
    const { stderr } = await print(box, "/loop Work --max 1");
    const pasted = await pasteIntoCmd(box, /^Next, to see the rounds: (.*)/m.exec(stderr)[1]);
    assert.match(pasted.stderr, /^Goal +Work/m);
    assert.deepEqual([pasted.code, box.requests.length], [0, 2]);
  });

  for (const [code, command, script, says] of [
    [0, "/loop Work --until-done", steps(write("a.txt", "a"), say("LOOP_DONE")), /The loop is off/],
    [1, "/loop Work", () => fail(401, "Invalid API key"), /the model cannot be reached/],
    [2, "/loop Work --max nonsense", steps(), /--max/],
    [3, "/loop Work --until-done --max 1", writing(1), /the --max limit was reached/],
  ]) {
    scenario(`print mode with no console exits with ${code} after ${command}`, { script }, async (box) => {
      const result = await finished(startCommand(box, ["-p", ...box.load, command], { detached: true }));
      assert.match(result.stderr, says);
      assert.equal(result.code, code);
    });
  }

  scenario("a check is refused at the start, as there is no bash", { script: writing() }, async (box) => {
    const { code, stderr } = await print(box, '/loop Work --check "npm test" --max 1');
    assert.match(stderr, /Pi's shell cannot run a check[^]*Install bash/);
    assert.deepEqual([code, box.requests.length], [2, 0]);
  });

  scenario("a command that Git Bash has made a path is refused", { script: steps(say("?")) }, async (box) => {
    const { code, stderr } = await print(box, "C:/Program Files/Git/loop-off");
    assert.match(stderr, /MSYS_NO_PATHCONV=1/);
    assert.deepEqual([code, box.requests.length], [2, 0]);
  });

  scenario(
    "a file is named once, and with forward slashes",
    {
      files: { "docs/TODO.md": "- [ ] One\n- [ ] Two\n" },
      script: steps(
        write("a.txt", "a"),
        write("docs\\TODO.md", "- [x] One\n- [ ] Two\n"),
        say("LOOP_DONE"),
        say("LOOP_DONE"),
      ),
    },
    async (box) => {
      const { code } = await print(box, "/loop Work --until-done --file docs\\TODO.md");
      const [{ doubts }] = box.custom("pi-loop-result");
      assert.deepEqual([code, doubts], [3, ["docs/TODO.md has an open box: [ ] Two"]]);
    },
  );
});
