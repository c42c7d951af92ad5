import {
  assert,
  assertWaited,
  bash,
  commitAll,
  fail,
  HANG,
  pair,
  print,
  rounds,
  say,
  scenario,
  sideBySide,
  sharedPi,
  steps,
  until,
} from "../../harness/scenario.js";
import { COMMAND, FILES, story } from "../../harness/story.js";

const reviews = (box) => box.requests.filter(({ model }) => model === "judge");
const claims = rounds({ act: (n) => bash(`touch ${n}`), report: () => "LOOP_DONE" });

sideBySide("the reviewer", () => {
  scenario(
    "silence for the step timeout is not a pass",
    { script: pair(claims, steps(HANG, say("PASS"))) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --until-done --review judge --step-timeout 8");
      const next = await box.round(2);
      assertWaited(reviews(box)[0], next, 7, 10);
      assert.match(next.instruction, /not accepted/);
      await pi.notice(/silent for 8s \(--step-timeout\)/);
    },
  );

  scenario(
    "the whole story ends on the green check alone, with exit 0",
    { files: FILES, script: story() },
    async (box) => {
      const git = commitAll(box);
      const { code, stderr } = await print(box, COMMAND);
      assert.equal(code, 0, stderr);
      assert.deepEqual(
        stderr.match(/#\d.*check ./g).map((line) => line.at(-1)),
        ["✗", "✗", "✓"],
      );
      assert.match(git("diff"), /^\+.*\[ '\]/m);
      assert.equal(git("status", "--short"), " M names.js\n");
      assert.match((await box.round(1)).instruction, /O'connor/);
      assert.match((await box.round(2)).instruction, /same as in round 1[^]*LOOP_DONE is rejected/);
      assert.match(
        (await box.round(3)).instruction,
        /reviewer says FAIL: the failing name has an apostrophe/,
      );
      assert.equal(reviews(box).length, 2);
    },
  );

  scenario(
    "it sees the goal, the latest check, the report and its verdicts, and its cost counts",
    { script: pair(rounds(), steps(say("FAIL: first cause"), say("FAIL: second cause"))) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type(
        `/loop The goal --check 'echo >> n; echo run $(wc -l < n); false' --review jud --max-cost 0.8`,
      );
      await pi.notice(/--max-cost limit/);
      const second = reviews(box)[1];
      assert.equal(second.body.tools, undefined);
      assert.equal(second.messages.length, 2);
      assert.match(second.last, /The goal[^]*> run 3[^]*Did 2\.[^]*FAIL: first cause/);
      assert.equal(box.requests.length, 8, "no review once the money is spent");
      assert.equal((await pi.ask("get_session_stats")).cost.toFixed(2), "0.80");
      assert.match(await pi.command("/loop status"), /Last verdict +FAIL: second cause/);
    },
  );

  scenario(
    "with no check it judges claims only, and only a plain PASS passes",
    {
      script: pair(
        rounds({ act: (n) => bash(`touch ${n}`), report: (n) => (n === 1 ? "Working." : "LOOP_DONE") }),
        steps(
          fail(500, "Down"),
          say("FAIL: it does not PASS"),
          say("Hmm."),
          { text: "PASS", stream: "cut" },
          say("**PASS**"),
          HANG,
        ),
      ),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --until-done --review scripted/judge");
      await pi.notice(/goal is met/);
      assert.equal(box.state().iteration, 6);
      assert.equal(reviews(box).length, 5);

      await pi.type("/loop");
      const review = await until(() => reviews(box)[5]);
      await pi.shows(/reviewing…/);
      await pi.type("/loop-off-now");
      await until(() => review.closedAt);
      await box.staysQuiet(1);
    },
  );
});
