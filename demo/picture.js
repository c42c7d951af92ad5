// Makes the README's picture: plays the demo in Pi's terminal UI, and has Charm's `freeze` draw two of its screens.
import { execFileSync, spawnSync } from "node:child_process";
import { join } from "node:path";
import { createSandbox, ROOT } from "../test/harness/sandbox.js";
import { startTerminal } from "../test/harness/terminal.js";
import { sleep } from "../test/harness/wait.js";

const PICTURE = join(ROOT, "docs/demo.svg");
const SIZE = { rows: 24, columns: 80 };
/** The default font would be embedded, which makes the file many times as large. */
const LOOK = ["--window", "--font.family", "monospace", "--font.size", "13"];

if (spawnSync("freeze", ["--version"]).error) {
  console.error("This needs tmux, and freeze from https://github.com/charmbracelet/freeze or conda-forge.");
  process.exit(1);
}

const box = await createSandbox();
try {
  // Pi's default theme leaves the colours to the terminal, and freeze's are hard to read.
  box.env.COLORTERM = "truecolor";
  const command = [process.execPath, join(import.meta.dirname, "run.js"), "--use-theme", "dark"];
  const terminal = await startTerminal(box, { command, ...SIZE });
  await terminal.shows(/^ ?Round 3 · /m, 120);
  const atWork = await terminal.coloured();
  await terminal.shows(/The loop is off/, 120);
  await sleep(500);
  const screens = `${atWork}\u001B[0m\n${"Later".padStart(SIZE.columns / 2)}\n\n${await terminal.coloured()}`;
  // freeze misplaces a background colour that spans several lines, so those are left out.
  const input = screens.replaceAll(/\p{Cc}\[48;[\d;]*m/gu, "");
  execFileSync("freeze", ["--language", "ansi", ...LOOK, "--output", PICTURE], { input });
  // The demo deletes its project as it ends.
  await terminal.press("C-d");
  await sleep(1000);
} finally {
  await box.close();
}
