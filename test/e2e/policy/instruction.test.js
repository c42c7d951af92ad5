import { assert, bash, LISTENER, rounds, scenario, sharedPi, sideBySide } from "../../harness/scenario.js";

sideBySide("the instruction", () => {
  scenario(
    "names the limit, and the last round knows that it is the last",
    { script: rounds() },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work --max 2");
      const [first, last] = [(await box.round(1)).instruction, (await box.round(2)).instruction];
      assert.match(first, /Only a limit or the user ends/);
      assert.doesNotMatch(first, /stop commands|last round/);
      assert.match(last, /This is the last round.*leave things working/);
      assert.doesNotMatch(last, /Never wrap up|Find the next/);
    },
  );

  const blocked = rounds({ report: () => "**LOOP_BLOCKED**: publishing needs NPM_OTP" });
  scenario(
    "forbids getting round a block, and the call says what is needed",
    { extensions: LISTENER, script: blocked },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Publish");
      assert.match(
        (await box.round(2)).instruction,
        /Never get round a missing credential, permission or approval/,
      );
      await pi.notice(/^attention idle: The model is blocked: "publishing needs NPM_OTP"/);
    },
  );

  const noisy = rounds({
    act: () => bash('echo "Start at $(date +%T.%N), seed $RANDOM"; echo 12 passed'),
  });
  scenario(
    "calls rounds idle whose results differ only in the clock and a seed",
    { script: noisy },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      assert.match((await box.round(5)).instruction, /did nothing new/);
    },
  );
});
