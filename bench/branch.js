// Times /loop-branch in a real Pi, after a loop that has written the chain.
import assert from "node:assert/strict";
import { commitAll } from "../test/harness/git.js";
import { bash, rounds } from "../test/harness/model.js";
import { startPi } from "../test/harness/pi.js";
import { createSandbox } from "../test/harness/sandbox.js";
import { median, peakMegabytes, timed } from "./measure.js";

/** Each round adds this many files, and a line to one more. The median of three, in ms. */
export async function branchTime(count, files) {
  const act = (n) => bash(`for i in $(seq ${files}); do echo ${n} $i > file-${n}-$i; done; echo ${n} >> log`);
  const box = await createSandbox(rounds({ act }), {
    keep: false,
    files: { ".gitattributes": "* text=auto\n" },
  });
  try {
    const git = commitAll(box);
    const pi = await startPi(box);
    await pi.type(`/loop Work --checkpoint --max ${count}`);
    await pi.notice(/--max limit/, 600);
    const times = [];
    for (const name of ["a", "b", "c"]) times.push(await timed(() => pi.type(`/loop-branch ${name}`)));
    assert.equal(Number(git("rev-list", "--count", "main..c")), count);
    return median(times);
  } finally {
    await box.close();
  }
}

/** The peak memory in MB that /loop-branch adds to a new Pi, after rounds that each change one file of 10 MB. */
export async function branchMemory(count) {
  const act = (n) => bash(`{ echo ${n}; yes a line of data | head -c 10000000; } > data`);
  const box = await createSandbox(rounds({ act }), { keep: false });
  try {
    const git = commitAll(box);
    let pi = await startPi(box);
    await pi.type(`/loop Work --checkpoint --max ${count}`);
    await pi.notice(/--max limit/, 600);
    await pi.quit();
    pi = await startPi(box, "--continue");
    const before = peakMegabytes(pi.pid);
    await pi.type("/loop-branch night");
    assert.equal(Number(git("rev-list", "--count", "main..night")), count);
    return peakMegabytes(pi.pid) - before;
  } finally {
    await box.close();
  }
}
