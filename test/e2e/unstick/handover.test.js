import {
  assert,
  bash,
  compactions,
  fail,
  rounds,
  say,
  scenario,
  sideBySide,
  sharedPi,
  steps,
  tool,
  until,
} from "../../harness/scenario.js";

sideBySide("handover", () => {
  for (const overflow of [fail(400, "prompt is too long"), fail(500, "Context size has been exceeded.")]) {
    scenario(
      `"${overflow.error}" gets two handovers without a good reply, and then a stop`,
      { script: steps(overflow, bash("true"), say("One."), ...Array(9).fill(overflow)) },
      async (box) => {
        const pi = await sharedPi(box);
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
      const pi = await sharedPi(box);
      await pi.type("/loop Work --unstick");
      await box.round(2);
      assert.equal(box.requests.filter(({ text }) => text.includes("POISON")).length, 2);
      await until(() => compactions(box).length === 1);
    },
  );
});
