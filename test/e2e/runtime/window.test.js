import {
  assert,
  bash,
  compactions,
  print,
  rounds,
  rows,
  scenario,
  sideBySide,
  STUB_TOKENS,
} from "../../harness/scenario.js";

const kinds = (box) =>
  compactions(box).map(({ details }) => (details === "pi-loop-handover" ? "handover" : "summary"));

sideBySide("small windows, with Pi's default settings", () => {
  for (const [contextWindow, lines, flags] of [
    [8192, 250, '--check "seq 5000; false"'],
    [16_384, 1500, ""],
    [24_576, 2000, "--unstick"],
  ]) {
    const script = rounds({ act: (n) => bash(`seq ${n} ${lines}`) });
    scenario(`${contextWindow} tokens: every round is a real one`, { contextWindow, script }, async (box) => {
      const { code, stderr } = await print(box, `/loop Work --max 12 ${flags}`);
      assert.equal(code, 0, stderr);
      const reports = rows(box).map(({ report }) => report);
      assert.deepEqual(
        reports,
        Array.from({ length: 12 }, (_, i) => `Did ${i + 1}.`),
      );
      const stubs = box.requests.filter(({ maxTokens }) => maxTokens <= STUB_TOKENS);
      assert.ok(stubs.length > 0 && stubs.length <= kinds(box).length, `${stubs.length} replies were cut`);
      assert.deepEqual(new Set(kinds(box)), new Set(["handover"]));
    });
  }
});
