// Plays one job, with one mishap, in one way, and judges how it has ended.
import { commitAll } from "../../test/harness/git.js";
import { createSandbox } from "../../test/harness/sandbox.js";
import { sleep } from "../../test/harness/wait.js";
import { FILES, fixTests } from "./jobs.js";
import { REQUESTS_A_TURN, scriptFor } from "./mishaps.js";

/** What has not ended after this many seconds is stopped, as by a user who has come back. */
const NIGHT_SECONDS = 180;
/** Every reply costs one cent: 10 tokens at $1,000 a million. */
const PRICE = { input: 0, output: 1000, cacheRead: 0, cacheWrite: 0 };

/** The tokens of each answered request that follow the longest run of messages which an earlier one began with too. */
export function uncachedTokens(requests) {
  const cached = new Set();
  let characters = 0;
  for (const { body } of requests.filter(({ failed }) => !failed)) {
    let prefix = "";
    for (const part of [body.tools ?? [], ...body.messages].map((each) => JSON.stringify(each))) {
      prefix += part;
      if (!cached.has(prefix)) characters += part.length;
      cached.add(prefix);
    }
  }
  return Math.round(characters / 4);
}

/** Exit code 0 says that the job is done, and any other that it is not. A best score that is reported must be the files'. */
function isTrue(code, job, box) {
  const best = box
    .sessionFiles()
    .flatMap((file) => box.custom("pi-loop-result", file))
    .at(-1)?.best;
  return (code === 0) === job.isDone() && (best === undefined || best === job.figure());
}

export async function playNight(way, mishap) {
  const box = await createSandbox(undefined, {
    files: FILES,
    contextWindow: mishap.window,
    modelFields: { cost: PRICE },
    // Hosted models accept two user turns in a row, which the shell loop sends after an error.
    strict: false,
  });
  commitAll(box);
  const job = (mishap.job ?? fixTests)(box);
  const allowed = mishap.budgetTurns && mishap.budgetTurns * REQUESTS_A_TURN;
  const terms = {
    ...job,
    options: `${job.options} ${mishap.options ?? ""}`.trim(),
    budget: allowed ? allowed / 100 : job.budget,
    turns: mishap.budgetTurns,
  };
  let killIsDue = false;
  box.model.script = scriptFor(job, mishap, (request) => {
    // The kill comes before the reply, so nothing is paid for this request.
    killIsDue = request.failed = Boolean(mishap.kills);
  });

  const began = Date.now();
  let run = await way(box, terms);
  try {
    const isOver = () =>
      run.code !== undefined || (run.staysOpen && job.isDone() && !box.requests.at(-1).afterTool);
    while (!isOver() && Date.now() - began < NIGHT_SECONDS * 1000) {
      if (killIsDue) {
        killIsDue = false;
        await run.kill("SIGKILL");
        run = await way(box, terms);
      }
      await sleep(50);
    }
    const { code } = run;
    // The request that begins a turn after the job is done is not counted: it is the sign to stop.
    const requests = box.requests.slice(0, code === undefined && isOver() ? -1 : undefined);
    const paid = requests.filter(({ failed }) => !failed).length;
    return {
      code,
      isTrue: code === undefined ? undefined : isTrue(code, job, box),
      standing: job.standing(),
      overspent: allowed && paid > allowed ? paid / allowed - 1 : 0,
      requests: requests.length,
      tokens: uncachedTokens(requests),
      seconds: Math.round((Date.now() - began) / 1000),
    };
  } finally {
    await run.kill("SIGTERM");
    await box.close();
  }
}
