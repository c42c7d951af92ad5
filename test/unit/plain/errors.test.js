import assert from "node:assert/strict";
import test from "node:test";
import { isHopeless } from "../../../features/runtime/headless.ts";
import { errorKind, readReset, readRetryAfter } from "../../../index.ts";
import { table } from "../../harness/states.js";
import errors from "../../fixtures/provider-errors.json" with { type: "json" };

const NEW_YEAR = Date.parse("2030-01-01T00:00:00Z");

test("provider errors are classed, with the status from the response or from the text", () => {
  for (const { status, text, kind } of errors.cases) {
    const read = (errorMessage, http) =>
      errorKind({ stopReason: "error", errorMessage }, http).replace(/limit|transient/, "retry");
    assert.equal(read(text, status ?? undefined), kind, text);
    if (!status) continue;
    assert.equal(read(`${status} ${text}`), kind, text);
    assert.equal(read(`Some API error (${status}): ${text}`), kind, text);
  }
});

table("stated reset times", (text) => readReset(text, NEW_YEAR), [
  ...errors.cases.map(({ text, resetSeconds = 0 }) => [text, resetSeconds]),
  ["Server requested 3600s retry delay", 3600],
  ["Please wait 2 hours, 5 minutes before retrying", 7500],
  ["You will regain access on 2030-01-01 at 02:00 UTC.", 7200],
  [`{"headers":{"X-RateLimit-Reset":"${NEW_YEAR + 90_000}"}}`, 90],
  ["Your limit resets at 2029-12-31T00:00:00Z", 0],
  ["Try again in a while.", 0],
  ["Try again in 5 more ways", 0],
]);

table(
  "errors that a headless start gives up on",
  (errorMessage) => isHopeless({ stopReason: "error", errorMessage, timestamp: NEW_YEAR }),
  [
    ...errors.cases.flatMap(({ status, text, hopeless }) =>
      hopeless ? [[`${status ?? ""} ${text}`, true]] : [],
    ),
    ["429 Rate limit reached. Add a payment method on your billing page to raise it.", false],
    ["401 Invalid API key", true],
    ["400 Your credit balance is too low to access the API.", true],
    ["402 Payment required", true],
    ["400 You're out of extra usage. Resets in 2h.", false],
    ["429 The usage limit has been reached", false],
    ["400 prompt is too long", false],
  ],
);

table("Retry-After", (header) => readRetryAfter(header, NEW_YEAR), [
  ["8", 8],
  ["Tue, 01 Jan 2030 00:01:00 GMT", 60],
  ["Mon, 01 Jan 2029 00:00:00 GMT", 0],
  ["soon", 0],
  [undefined, 0],
]);

test("an outage that mentions a balancer is no usage limit", () => {
  for (const { status, text } of errors.cases.filter(({ limit }) => limit === false)) {
    assert.equal(errorKind({ stopReason: "error", errorMessage: text }, status), "transient");
  }
});
