import {
  assert,
  bash,
  rounds,
  say,
  scenario,
  sideBySide,
  sharedPi,
  steps,
  write,
} from "../../harness/scenario.js";
import { heavy } from "../../harness/wait.js";

sideBySide("handover", () => {
  let correct;
  const act = async (n) => {
    if (n === 3) await correct();
    return { tools: [...write("PROGRESS.md", `Reached step ${n}`).tools, ...write("work", `${n}`).tools] };
  };
  const work = rounds({ last: 60, act });
  scenario(
    "--fresh keeps requests flat, and the user's correction in them",
    { script: (request) => (request.last === "use tabs" ? say("Will do.") : work(request)) },
    async (box) => {
      const pi = await sharedPi(box);
      correct = () => pi.type("use tabs");
      await heavy(async () => {
        await pi.type("/loop The goal --fresh");
        await box.round(61, 90);
      });
      const [early, late] = [await box.round(20), await box.round(60)];
      assert.ok(late.size <= early.size * 1.01);
      assert.equal(late.messages.length, 4);
      assert.match(late.text, /Round 50 [^]*Round 59 .*Did 59[^]*- use tabs[^]*Reached step 59[^]*The goal/);
      assert.doesNotMatch(late.text, /Round 49 /);
      assert.match(late.instruction, /Keep PROGRESS\.md/);
      assert.ok(!box.requests.some(({ isSummary }) => isSummary));
    },
  );

  scenario(
    "--fresh hands over after a round that the loop cut short",
    { script: steps(bash("sleep 600")) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --fresh --step-timeout 1");
      assert.equal((await box.round(2)).messages.length, 4);
    },
  );
});
