// What a plain loop adds to the start of its first round, in a very large repository.
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { commitAll } from "../test/harness/git.js";
import { HANG } from "../test/harness/model.js";
import { startPi } from "../test/harness/pi.js";
import { createSandbox } from "../test/harness/sandbox.js";
import { sleep, until } from "../test/harness/wait.js";
import { peakMegabytes } from "./measure.js";

const FOLDERS = 400;

/** The time from `/loop` to the first request in ms, and the MB that this adds to Pi's peak memory. */
export async function startCost(size) {
  const box = await createSandbox(() => HANG);
  try {
    for (let i = 0; i < FOLDERS; i++) mkdirSync(join(box.project, `${i}`));
    for (let i = 0; i < size; i++)
      writeFileSync(join(box.project, `${i % FOLDERS}`, `${i}.txt`), `File ${i % 997}\n`);
    // Git reads again every file that is as new as its index.
    await sleep(1100);
    commitAll(box);
    const pi = await startPi(box);
    const [before, began] = [peakMegabytes(pi.pid), Date.now()];
    await pi.type("/loop Work");
    const { at } = await until(() => box.requests[0]);
    return { ms: at - began, megabytes: peakMegabytes(pi.pid) - before };
  } finally {
    await box.close();
  }
}
