// What the end-to-end tests share.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { availableParallelism } from "node:os";
import { describe, it } from "node:test";
import { rowsIn } from "./entries.js";
import { extendsRequest } from "./model.js";
import { createSandbox } from "./sandbox.js";
import { sharedPi } from "./shared.js";
import { sleep, until } from "./wait.js";

export { textOf } from "./dialects.js";
export * from "./git.js";
export * from "./model.js";
export * from "./pi.js";
export * from "./shared.js";
export { assert, sleep, until };

export const sideBySide = (name, body) => void describe(name, { concurrency: true }, body);

/** Scenarios mostly wait, so many run at once. More would only need more Pis, and slow each other down. */
let places = 12 * availableParallelism();
const waiting = [];

async function inTurn(work) {
  if (places > 0) places--;
  else await new Promise((begin) => waiting.push(begin));
  try {
    await work();
  } finally {
    if (waiting.length > 0) waiting.shift()();
    else places++;
  }
}

/** A test with a sandbox of its own. An extension error, a crash of Pi or a malformed request fails it. */
export function scenario(name, { script, ...options }, body) {
  const play = async () => {
    const box = await createSandbox(script, options);
    box.request = (n, seconds) => until(() => box.requests[n - 1], seconds);
    box.round = (n, seconds) => until(() => box.requests.find(({ round }) => round === n), seconds);
    box.staysQuiet = async (seconds) => {
      const before = box.requests.length;
      await sleep(seconds * 1000);
      assert.equal(box.requests.length, before, "no further request");
    };
    try {
      await body(box);
      assert.deepEqual([...(box.errors ?? []), ...box.model.rejected], []);
    } finally {
      await box.close();
    }
  };
  it(name, () => inTurn(play));
}

/** Types a command that starts the loop, and gives the ending's text with the fields of its result. */
export async function runToEnd(box, pi, command) {
  const before = pi.notices.length;
  await pi.type(command);
  const text = await until(
    () => pi.notices.slice(before).find((notice) => notice.startsWith("The loop is off")),
    90,
  ).catch(() => assert.fail(`The loop has not ended:\n${pi.notices.join("\n")}\n${pi.status}`));
  return { text, ...box.custom("pi-loop-result").at(-1) };
}

/** Runs a loop to its end on a shared Pi, and gives all that the user was told. */
export async function toldOf(box, command) {
  const pi = await sharedPi(box);
  await runToEnd(box, pi, command);
  return pi.notices.join("\n");
}

/** A reply that the test gives when it chooses. */
export function held() {
  const { promise, resolve } = Promise.withResolvers();
  return Object.assign(() => promise, { release: resolve });
}

export const compactions = (box) => box.entries().filter(({ type }) => type === "compaction");
export const rows = (box) => rowsIn(box.entries());
export const count = (text, part) => text.split(part).length - 1;

export function prefixBreaks(requests) {
  const work = requests.filter((request) => !request.isSummary);
  return work.slice(1).filter((request, i) => !extendsRequest(request, work[i])).length;
}

/** The loop waited, and not as long as the next step of its series or the watchdog would. */
export function assertWaited(from, to, seconds, slack = 4) {
  const waited = (to.at - from.at) / 1000;
  assert.ok(waited >= seconds - 0.05 && waited < seconds + slack, `waited ${waited}s, not ${seconds}s`);
}

export function assertAlternates({ messages }) {
  const roles = messages.map(({ role }) => role).join(" ");
  assert.doesNotMatch(roles, /user user|assistant assistant/);
}

export function isRunning(pid) {
  try {
    return !execFileSync("ps", ["-o", "stat=", "-p", String(pid).trim()], { encoding: "utf8" }).startsWith(
      "Z",
    );
  } catch {
    return false;
  }
}

/** Settings under which Pi finds something to compact in a history of a few rounds. */
export const SMALL_HISTORY = { compaction: { keepRecentTokens: 20, reserveTokens: 1000 } };
