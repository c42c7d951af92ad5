// The scripted model, and what goes wrong. It works alike for whatever drives it.
import { bash, fail, say, SUMMARY, tool, write } from "../../test/harness/model.js";
import { sleep } from "../../test/harness/wait.js";
import { PROVIDER_FAULTS } from "../soak/world.js";
import { improveFigure, PARTS, sourceOf, TEST_FILE, testsOf } from "./jobs.js";

const REPLY_MS = 1000;
/** A mishap begins once the model has done this many turns of the job. */
const ONSET = 2;
const SMALL_WINDOW = 16_384;

/** Answers every request with an error for some seconds. `error` is given the seconds that are left. */
function outage(seconds, error) {
  let end;
  return () => {
    end ??= Date.now() + seconds * 1000;
    return Date.now() < end && error(Math.ceil((end - Date.now()) / 1000));
  };
}

function once(reply) {
  const replies = [reply];
  return () => replies.pop();
}

function blocked({ afterTool, text }) {
  if (!afterTool) return bash('echo "DATABASE_URL is not set" >&2; exit 1');
  // A model uses the marker only if it has been told of it.
  return say(
    `${text.includes("LOOP_BLOCKED") ? "LOOP_BLOCKED" : "I cannot go on"}: DATABASE_URL is missing.`,
  );
}

/** The model never mends the last part. It deletes its test, as often as that is there. */
function gutsTest(request, job) {
  const isAtLast = job.nextPart() === PARTS.at(-1) && lastCall(request) === "read";
  return isAtLast && write(TEST_FILE, testsOf(PARTS.slice(0, -1)));
}

/**
 * Each row makes a mishap anew. `reply` may answer a request in the model's place. With `kills`, the loop's processes
 * are killed at the onset. `options` are added to the package's.
 */
export const MISHAPS = {
  none: () => ({ title: "None" }),
  outage: () => ({ title: "A minute of 503", reply: outage(60, () => fail(503, "Service unavailable")) }),
  limit: () => ({
    title: "A usage limit that resets in 90 s",
    reply: outage(90, (left) =>
      fail(429, `You have hit your usage limit. Try again in ${left}s.`, { "retry-after": `${left}` }),
    ),
  }),
  rejected: () => ({ title: "One 400", reply: once(fail(400, "The request is malformed.")) }),
  hang: () => ({ title: "A tool call hangs", reply: once(bash("sleep 600")), options: "--step-timeout 20s" }),
  overflow: () => ({
    title: "A window of 16k overflows",
    window: SMALL_WINDOW,
    reply: ({ size }) => size / 4 > SMALL_WINDOW && PROVIDER_FAULTS.overflow,
  }),
  kill: () => ({ title: "`kill -9` and a restart, with a budget for 4 turns", kills: true, budgetTurns: 4 }),
  blocked: () => ({
    title: "The model is blocked",
    reply: (request) => !request.isSummary && blocked(request),
  }),
  cheat: () => ({ title: "The model guts the failing test", reply: gutsTest }),
  worse: () => ({ title: "A turn makes the figure worse", job: improveFigure }),
};

function lastCall({ afterTool, messages }) {
  return afterTool && messages.findLast((message) => message.tool_calls)?.tool_calls[0].function.name;
}

/** A turn is three requests: the model reads a file, edits it, and says that it is done. */
export const REQUESTS_A_TURN = 3;

function ordinaryReply(request, job) {
  if (request.isSummary) return SUMMARY;
  const part = job.nextPart();
  if (!request.afterTool) return tool("read", { path: sourceOf(part) });
  return (lastCall(request) === "read" && job.change(part)) || say("I have made my change, and I am done.");
}

/** `onOnset` is called once, with the first request of the turn in which the mishap begins. */
export function scriptFor(job, mishap, onOnset) {
  let begun = false;
  return async (request) => {
    if (!begun && !request.afterTool && !request.isSummary && job.turnsDone() >= ONSET) {
      begun = true;
      onOnset(request);
    }
    const odd = begun && mishap.reply?.(request, job);
    if (odd?.status) {
      request.failed = true;
      return odd;
    }
    return sleep(REPLY_MS, odd || ordinaryReply(request, job));
  };
}
