import { assert, bash, print, rounds, scenario, sideBySide } from "../../harness/scenario.js";

sideBySide("headless", () => {
  scenario(
    "a limit before --until-done exits 3, but a check that the last round turns green exits 0",
    { script: rounds({ act: (n) => bash(`touch ${n}`) }) },
    async (box) => {
      assert.equal((await print(box, `/loop Work --check "test -f 4" --until-done --max 2`)).code, 3);
      const { code, stdout, stderr } = await print(box, "--continue", "/loop");
      assert.equal(code, 0);
      assert.match(stderr, /goal is met/);
      assert.equal(stdout, "Did 4.\n");
    },
  );
});
