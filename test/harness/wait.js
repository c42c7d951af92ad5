import { once } from "node:events";
import { mkdirSync, rmdirSync } from "node:fs";
import { createServer } from "node:net";
import { availableParallelism, tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

export { sleep };

/** Seconds that Pi gets to start. The first start on a machine also transpiles the extension. */
export const START = 120;

/** Resolves with the first truthy result of `probe`. */
export async function until(probe, seconds = 40) {
  const deadline = Date.now() + seconds * 1000;
  for (let pause = 10; ; pause = Math.min(pause * 1.2, 150)) {
    const result = await probe();
    if (result) return result;
    if (Date.now() > deadline) throw new Error(`Timed out waiting for ${probe}`);
    await sleep(pause);
  }
}

export async function freePort() {
  const server = createServer();
  await once(server.listen(0, "127.0.0.1"), "listening");
  const { port } = server.address();
  await promisify(server.close.bind(server))();
  return port;
}

let queue = Promise.resolve();

async function takeSlot() {
  for (;;) {
    for (let i = 0; i < availableParallelism(); i++) {
      const slot = join(tmpdir(), `pi-loop-slot-${process.ppid}-${i}`);
      try {
        mkdirSync(slot);
        return slot;
      } catch (error) {
        if (error.code !== "EEXIST") throw error;
      }
    }
    await sleep(25);
  }
}

/**
 * Runs processor-heavy work, such as starting Pi, on at most one core each across all test files.
 * Tests mostly wait, so all run side by side; without this their starts would starve each other.
 */
export async function heavy(work) {
  if (!process.env.NODE_TEST_CONTEXT) return work();
  const slot = await (queue = queue.then(takeSlot));
  try {
    return await work();
  } finally {
    rmdirSync(slot);
  }
}
