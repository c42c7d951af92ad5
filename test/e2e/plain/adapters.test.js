import cases from "../../fixtures/provider-errors.json" with { type: "json" };
import { DIALECTS } from "../../harness/dialects.js";
import {
  assert,
  bash,
  fail,
  REFUSAL,
  say,
  scenario,
  sharedPi,
  sideBySide,
  SMALL_HISTORY,
  steps,
  until,
} from "../../harness/scenario.js";
import { heavy } from "../../harness/wait.js";

const history = () => [bash("seq 100"), say("One."), bash("seq 101"), say("Two.")];

async function assertSorted(box, pi, { reply, text, kind, resetSeconds = 0 }) {
  const sent = box.requests.length;
  box.model.script = steps(...history(), reply);
  await pi.type("/loop Work");
  if (kind === "overflow") {
    const after = await until(() => box.requests.slice(sent + 5).find(({ isSummary }) => !isSummary));
    assert.ok(box.requests[sent + 5].isSummary, `never retried as is: ${text}`);
    assert.match(after.text, /Summary of the work/, text);
  } else {
    await pi.shows(/↻/);
    const { failure } = box.state();
    assert.equal(failure.kind === "poisoned" ? "poisoned" : "retry", kind, text);
    assert.equal(failure.retryAfter, resetSeconds, text);
    await pi.type("/loop");
    assert.equal((await box.request(sent + 6)).round, box.requests[sent + 4].round, text);
    assert.ok(!box.requests.slice(sent).some(({ isSummary }) => isSummary), text);
  }
  assert.match(await pi.command("/loop-off-now"), /you stopped it/, text);
  await pi.idle();
}

sideBySide("each known error is compacted or retried, as its kind asks", () => {
  for (const api of Object.keys(DIALECTS)) {
    // Google's API has no error event inside a stream.
    const errors = cases.cases
      .filter(({ status }) => status || !api.startsWith("google"))
      .map((row) => ({ ...row, reply: fail(row.status, row.text) }));
    scenario(api, { api, settings: SMALL_HISTORY, script: steps() }, async (box) => {
      const pi = await sharedPi(box);
      await heavy(async () => {
        for (const row of [...errors, { reply: REFUSAL, text: "a refusal", kind: "poisoned" }]) {
          await assertSorted(box, pi, row);
        }
      });
    });
  }
});
