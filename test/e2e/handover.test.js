import { execFileSync } from "node:child_process";
import { mkdirSync, rmSync, truncateSync, appendFileSync } from "node:fs";
import { join } from "node:path";
import {
  assert,
  bash,
  compactions,
  fail,
  rounds,
  say,
  scenario,
  sideBySide,
  startPi,
  steps,
  tool,
  until,
  write,
} from "../harness/scenario.js";
import { heavy } from "../harness/wait.js";

sideBySide("handover", () => {
  let correct;
  const act = async (n) => {
    if (n === 3) await correct();
    return write("PROGRESS.md", `Reached step ${n}`);
  };
  const work = rounds({ last: 60, act });
  scenario(
    "--fresh keeps requests flat, and the user's correction in them",
    { script: (request) => (request.last === "use tabs" ? say("Will do.") : work(request)) },
    async (box) => {
      const pi = await startPi(box);
      correct = () => pi.type("use tabs");
      await heavy(async () => {
        await pi.type("/loop The goal --fresh");
        await box.round(61, 90);
      });
      const [early, late] = [await box.round(20), await box.round(60)];
      assert.ok(late.size <= early.size * 1.01);
      assert.equal(late.messages.length, 3);
      assert.match(late.text, /The goal[^]*Round 50 [^]*Round 59 .*Did 59[^]*- use tabs[^]*Reached step 59/);
      assert.doesNotMatch(late.text, /Round 49 /);
      assert.match(late.instruction, /Keep PROGRESS\.md/);
      assert.ok(!box.requests.some(({ isSummary }) => isSummary));
    },
  );

  const goal = "g".repeat(5000);
  scenario(
    "the summary is bounded whatever PROGRESS.md is, with a check and a long goal too",
    { script: steps() },
    async (box) => {
      const path = join(box.project, "PROGRESS.md");
      const forms = [
        () => {},
        () => mkdirSync(path),
        () => execFileSync("mkfifo", [path]),
        () => {
          box.write({ "PROGRESS.md": "start" });
          truncateSync(path, 100_000_000);
          appendFileSync(path, `${"x".repeat(20_000)} the end`);
        },
      ];
      box.model.script = rounds({
        last: 4,
        act: (n) => {
          rmSync(path, { recursive: true, force: true });
          forms[n - 1]();
          return bash(`echo ${n}`);
        },
        report: (n) => `${n} long `.repeat(5000),
      });
      const pi = await startPi(box);
      await pi.type(`/loop ${goal} --fresh --check "false"`);
      const last = await box.round(5);
      assert.equal(compactions(box).length, 4);
      assert.ok(compactions(box).every(({ summary }) => summary.length <= 24_000 + goal.length));
      assert.match(last.text, /x the end/);
      assert.equal(last.text.split(goal).length, 2, "the goal stands once");
    },
  );

  scenario(
    "--fresh hands over after a round that the loop cut short",
    { script: steps(bash("sleep 600")) },
    async (box) => {
      const pi = await startPi(box);
      await pi.type("/loop Work --fresh --step-timeout 1");
      assert.equal((await box.round(2)).messages.length, 3);
    },
  );

  for (const overflow of [fail(400, "prompt is too long"), fail(500, "Context size has been exceeded.")]) {
    scenario(
      `"${overflow.error}" gets two handovers without a good reply, and then a stop`,
      { script: steps(overflow, bash("true"), say("One."), ...Array(9).fill(overflow)) },
      async (box) => {
        const pi = await startPi(box);
        await pi.type("/loop Work --unstick");
        await pi.notice(/even a fresh context does not fit/);
        assert.deepEqual(
          box.requests.map(({ round }) => round),
          [1, 1, 1, 2, 2, 2],
        );
        assert.equal(compactions(box).length, 3);
      },
    );
  }

  const poisoned = (request) => {
    if (request.text.includes("POISON")) return fail(400, `image exceeds 5 MB maximum (req_${request.at})`);
    return rounds({
      last: 1,
      act: () => (box.requests.length === 1 ? tool("read", { path: "big" }) : bash("true")),
    })(request);
  };
  let box;
  scenario(
    "a poisoned history is handed over, and work goes on",
    { files: { big: "POISON" }, script: poisoned },
    async (sandbox) => {
      box = sandbox;
      const pi = await startPi(box);
      await pi.type("/loop Work --unstick");
      await box.round(2);
      assert.equal(box.requests.filter(({ text }) => text.includes("POISON")).length, 2);
      await until(() => compactions(box).length === 1);
    },
  );
});
