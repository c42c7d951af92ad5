// The benchmark of mishaps counts and judges rightly.
import { execFile } from "node:child_process";
import { join } from "node:path";
import { it } from "node:test";
import { promisify } from "node:util";
import { uncachedTokens } from "../../bench/mishaps/night.js";
import { ROOT } from "../harness/sandbox.js";
import { assert, sideBySide } from "../harness/scenario.js";

/** Each of these messages is 100 tokens as JSON. */
const request = (letters, more) => ({
  body: { tools: "12", messages: letters.split("").map((letter) => letter.repeat(398)) },
  ...more,
});

sideBySide("the benchmark of mishaps", () => {
  void it("counts what follows the longest beginning that was sent before, and no failed request", () => {
    const requests = [request("ab"), request("abc"), request("axc"), request("xyz", { failed: true })];
    assert.equal(uncachedTokens(requests), 1 + 200 + 100 + 200);
  });

  void it("holds the package to its budget over a kill, and finds out another column that claims too much", async () => {
    const start = 'pi -p -e "$EXTENSION" "/loop $goal --max 1"';
    const run = [join(ROOT, "bench/mishaps/run.js"), "--start", start, "kill"];
    const env = { PATH: process.env.PATH, EXTENSION: ROOT };
    const { stdout } = await promisify(execFile)(process.execPath, run, { env });
    assert.match(stdout, /\| Package \| exit 3, 4 of 6 fixed \| yes \| 13 \|/);
    assert.match(stdout, /\| Other: .* \| exit 0, 1 of 6 fixed \| \*\*no\*\* \| 3 \|/);
  });
});
