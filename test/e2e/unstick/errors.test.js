import {
  assert,
  bash,
  compactions,
  fail,
  REFUSAL,
  rounds,
  scenario,
  sideBySide,
  sharedPi,
} from "../../harness/scenario.js";

sideBySide("provider errors", () => {
  for (const [name, error] of [
    ["a refusal", REFUSAL],
    ["an error inside the stream", fail(null, "No tool output found for function call call_1.")],
  ]) {
    const work = rounds({ last: 2, act: (n) => bash(n === 1 ? "echo $((660 + 6))" : "true") });
    scenario(
      `${name} that comes again is handed over under --unstick`,
      {
        script: (request) =>
          request.messages.some(({ content }) => content === "666\n") && request.round === 2
            ? error
            : work(request),
      },
      async (box) => {
        const pi = await sharedPi(box);
        await pi.type("/loop Work --unstick");
        await box.round(3);
        assert.deepEqual(
          box.requests.map(({ round }) => round),
          [1, 1, 2, 2, 2, 2, 3],
        );
        assert.equal(compactions(box).length, 1);
      },
    );
  }
});
