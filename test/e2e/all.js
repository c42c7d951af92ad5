// Runs the end-to-end tests in one process, in which they can hand their Pis on. Each file can also be run alone.
import { readdirSync } from "node:fs";
import { sideBySide } from "../harness/scenario.js";

const files = readdirSync(import.meta.dirname, { recursive: true }).filter((name) =>
  name.endsWith(".test.js"),
);

sideBySide("on a real Pi", async () => {
  for (const file of files.map(String).toSorted()) await import(`./${file}`);
});
