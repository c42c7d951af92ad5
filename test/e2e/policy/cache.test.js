// Pi's warming of the prompt cache. With a lifetime of 14 s, Pi asks every 4 s.
import { lone } from "../../harness/lone.js";
import {
  assert,
  bash,
  HANG,
  rounds,
  say,
  scenario,
  sharedPi,
  sideBySide,
  sleep,
  startPi,
  until,
} from "../../harness/scenario.js";

const modelFields = {
  promptCache: { short: 14 },
  contextWindow: 2_000_000,
  cost: { input: 5, output: 0, cacheRead: 0.25, cacheWrite: 6.25 },
};
/** Pi warms an idle session by itself at the larger size only. */
const [SMALL, LARGE] = [20_000, 1_000_000];

/** A refresh asks for one token. */
const refreshes = (box) => box.requests.filter(({ maxTokens }) => maxTokens === 1).length;
const sized = (tokens, script) => ({
  modelFields,
  script: (request) => ({ ...script(request), usage: { prompt_tokens: tokens } }),
});
const SLOW = '--check "[ $LOOP_ROUND != 1 ] || sleep 11"';

sideBySide("the prompt cache", () => {
  const aside = {
    "aside.js": `export default (pi) => pi.on("before_agent_start", () =>
      ({ message: { customType: "aside", content: "An aside.", display: false } }));`,
  };
  scenario(
    "is warmed with no loop on, behind another extension's message",
    { ...sized(LARGE, () => say("Hi.")), extensions: aside, strict: false },
    async (box) => {
      await (await sharedPi(box)).type("Hello");
      await until(() => refreshes(box) > 0);
    },
  );

  for (const [when, options, warms] of [
    ["during a long check", SLOW, true],
    ["during a delay", "--delay 11", true],
    ["before a handover", `${SLOW} --fresh`, false],
    ["for a delay that costs more than a miss", "--delay 20m", false],
    ["after the last round", `${SLOW} --max 1`, false],
    ["past --max-cost", "--delay 11 --max-cost 0.204", false],
  ]) {
    scenario(`is ${warms ? "" : "not "}warmed ${when}`, sized(SMALL, rounds({ last: 1 })), async (box) => {
      const pi = await sharedPi(box);
      await pi.type(`/loop Work ${options}`);
      await box.request(2);
      await (warms ? until(() => refreshes(box) > 0) : sleep(9000));
      assert.equal(refreshes(box) > 0, warms);
      if (!warms) return;
      await until(() => box.entries().some(({ kind }) => kind === "cache_warm"));
      await pi.type("/loop-off-now");
      await pi.notice(/you stopped it/);
      assert.ok(box.custom("pi-loop-result")[0].cost > 0.2, "the refresh counts as cost");
    });
  }

  const oneCall = (request) => (request.afterTool ? HANG : bash("true"));
  for (const [what, host] of [
    ["package", (box) => box],
    ["lone file", lone],
  ]) {
    scenario(`is not warmed after a stop of the ${what}`, sized(LARGE, oneCall), async (box) => {
      const pi = await startPi(host(box));
      await pi.type("/loop Work");
      await box.request(2);
      await pi.type("/loop-off-now");
      await box.staysQuiet(7);
    });
  }
});
