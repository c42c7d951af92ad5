// What a round did is settled once: nothing that comes later changes it.
import { assert, held, say, scenario, sharedPi, sideBySide, steps } from "../../harness/scenario.js";

sideBySide("a round's outcome", () => {
  const busy = held();
  scenario(
    "under --fresh, round 1 sees the conversation of a busy Pi",
    { script: steps(busy) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("Make a plan");
      await box.request(1);
      await pi.type("/loop Carry it out --fresh");
      busy.release(say("The plan is this."));
      assert.match((await box.round(1)).text, /Make a plan\nThe plan is this/);
    },
  );
});
