// What a round did is settled once: nothing that comes later changes it.
import { assert, fail, HANG, scenario, sharedPi, sideBySide, steps, until } from "../../harness/scenario.js";

sideBySide("a round's outcome", () => {
  scenario(
    "preparing ends with its run, however that ends",
    { settings: { retry: { enabled: false } }, script: steps(HANG, fail(401, "No key")) },
    async (box) => {
      const pi = await sharedPi(box);
      const ends = () => pi.notices.filter((text) => text.includes("--prepare ended")).length;
      await pi.type("/loop Work --prepare");
      await box.request(1);
      await pi.esc();
      await until(() => ends() === 1);
      await pi.type("/loop Work --prepare");
      await until(() => ends() === 2);
      assert.match(await pi.command("/loop Work"), /The loop is on/);
    },
  );
});
