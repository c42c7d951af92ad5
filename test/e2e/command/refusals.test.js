import { assert, scenario, sharedPi, sideBySide, steps } from "../../harness/scenario.js";

sideBySide("refusals", () => {
  scenario("a refused command names the cause and changes nothing", { script: steps() }, async (box) => {
    const pi = await sharedPi(box);
    const refusals = async () => {
      for (const [typed, cause] of [
        ["Other --max ten", /--max takes a whole number/],
        ["Other --mx 3", /Did you mean --max\?/],
        ["Other --file missing.md", /missing\.md is not a file/],
        ["Other --review judge", /needs --check/],
        ["Other --model nothing-like-it", /No model matches.*scripted\/worker/],
        ["Other --model r", /several models: scripted\/worker, .*scripted\/strong/],
        ["Other --rescue-model claude", /No credentials for .*claude.*Available: scripted/],
        ["x".repeat(100_001), /over 100,000 characters/],
      ]) {
        assert.match(await pi.command(`/loop ${typed}`), cause);
      }
    };
    await refusals();
    assert.match(await pi.command("/loop status"), /no goal yet/);
    assert.match(await pi.command("/loop help all"), /--rescue-model MODEL/);
    await pi.type("/loop Work --max 5");
    await box.request(1);
    const before = box.entries().length;
    await refusals();
    assert.equal(box.entries().length, before);
    assert.equal(box.requests.length, 1);
  });
});
