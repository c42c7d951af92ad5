// Drives Pi's real terminal UI in a tmux server of its own.
import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import { PI } from "./sandbox.js";
import { heavy, sleep, START, until } from "./wait.js";

export function startTerminal(
  box,
  { command = [PI, ...box.load], ready = /worker/, rows = 50, columns = 80 } = {},
) {
  const tmux = async (...args) => {
    const all = ["-u", "-f", "/dev/null", "-S", join(box.root, "tmux"), ...args];
    return (await promisify(execFile)("tmux", all, { env: box.env, cwd: box.project })).stdout;
  };
  const screen = () => tmux("capture-pane", "-p");
  const terminal = {
    screen,
    /** The screen with the escape sequences for its colours. */
    coloured: () => tmux("capture-pane", "-p", "-e"),
    close: () =>
      tmux("kill-server").then(
        () => sleep(300),
        () => {},
      ),
    record: (file) => tmux("pipe-pane", `cat > ${file}`),
    press: (...keys) => tmux("send-keys", ...keys),
    keys: (text) => tmux("send-keys", "-l", "--", text),
    async type(text) {
      await terminal.keys(text);
      await sleep(150);
      await terminal.press("Enter");
    },
    async shows(pattern, seconds) {
      let text;
      await until(async () => pattern.test((text = await screen())), seconds).catch(() => {
        throw new Error(`The screen never showed ${pattern}:\n${text}`);
      });
      return text;
    },
  };
  box.cleanups.push(terminal.close);
  return heavy(async () => {
    await tmux("new-session", "-d", "-x", String(columns), "-y", String(rows), ...command);
    await terminal.shows(ready, START);
    await sleep(300);
    return terminal;
  });
}
