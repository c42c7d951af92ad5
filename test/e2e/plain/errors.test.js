import {
  assert,
  assertWaited,
  attention,
  bash,
  fail,
  LISTENER,
  prefixBreaks,
  say,
  scenario,
  sideBySide,
  sharedPi,
  startPi,
  steps,
} from "../../harness/scenario.js";

sideBySide("provider errors", () => {
  scenario(
    "an outage backs off with the same request, and a good reply resets the series",
    {
      script: steps(
        fail(500, "Down"),
        { drop: true },
        bash("true"),
        { text: "Hal", stream: "cut" },
        say("Back."),
      ),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await box.round(2, 60);
      const [first, second, third, cut, retry] = box.requests;
      assertWaited(first, second, 5);
      assertWaited(second, third, 10);
      assertWaited(cut, retry, 5);
      assert.deepEqual(third.messages, first.messages);
      assert.match(retry.instruction, /^Loop round 1\.[^]*ended in an error/);
      assert.equal(prefixBreaks(box.requests), 0);
      assert.ok(["∞ loop ↻ 9s", "∞ loop ↻ 3s"].every((text) => pi.statuses.includes(text)));
      assert.ok(!pi.statuses.some((text) => text.includes("⚠")));
      assert.ok(!pi.notices.some((text) => text.includes("Esc")));
    },
  );

  let date;
  const dated = () => {
    date = new Date(Date.now() + 8000).toUTCString();
    return fail(429, "Slow down", { "retry-after": date });
  };
  scenario(
    "Retry-After is kept, in seconds and as a date",
    { script: steps(fail(429, "Slow down", { "retry-after": "8" }), bash("true"), dated) },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      const last = await box.request(4);
      assertWaited(box.requests[0], box.requests[1], 8);
      assertWaited({ at: Date.parse(date) }, last, 0);
    },
  );

  scenario(
    "a message typed during a backoff is answered at once, and then the round goes on",
    {
      settings: { retry: { enabled: false } },
      script: steps(fail(429, "Slow down", { "retry-after": "600" }), say("Yes.")),
    },
    async (box) => {
      const pi = await sharedPi(box);
      await pi.type("/loop Work");
      await pi.shows(/↻/);
      await pi.type("Are you there?");
      const next = await box.request(3, 10);
      assert.equal(box.requests[1].last, "Are you there?");
      assertWaited(box.requests[1], next, 0);
      assert.match(next.last, /^Loop round 1\./);
      assert.equal(prefixBreaks(box.requests), 0);
    },
  );

  const limit = fail(429, "You have hit your usage limit. Try again in ~150 min.");
  scenario(
    "a stated reset is waited for, and a long one calls the user once, with the clock time",
    { extensions: LISTENER, script: steps(fail(429, "Please retry in 8s."), bash("true"), limit, limit) },
    async (box) => {
      box.env.TZ = "UTC";
      const pi = await startPi(box);
      await pi.type("/loop Work");
      const third = await box.request(3);
      assertWaited(box.requests[0], box.requests[1], 8);
      const [, hour, minute] = /resume at .*?(\d\d):(\d\d)\. /.exec(await pi.notice(/^attention limit/));
      const minutes = (hour * 60 + Number(minute) - third.at / 60_000) % 1440;
      assert.ok(Math.abs(minutes + 1440 - 150) < 2 || Math.abs(minutes - 150) < 2, `${minutes}`);
      await pi.shows(/↻ (?:900|8\d\d)s/);
      await pi.type("/loop");
      await box.request(4);
      await box.staysQuiet(2);
      assert.deepEqual(attention(pi), ["limit"]);
    },
  );
});
