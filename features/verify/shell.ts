// Runs a command in Pi's shell, and leaves none of its processes behind.
import { randomUUID } from "node:crypto";
import { StringDecoder } from "node:string_decoder";
import * as Ai from "@earendil-works/pi-ai";
import * as Pi from "@earendil-works/pi-coding-agent";
import { type Host, joinTruthy, oneLine, Refusal, WINDOWS } from "../../index.ts";
import { expandPath } from "../util/files.ts";
import { singleQuoted, writeDuration } from "../util/text.ts";
import { needsPipefail, PIPE_MARK, withPipefail } from "./pipes.ts";

const PROBE_SECONDS = 30;

/**
 * Runs a command in Pi's shell, and says how it ended. Pi would wait for as long as a daemon keeps
 * writing, so the output goes through `cat` and a mark ends it. Pi cannot clean up after its own
 * `kill -9` either, so a watcher in a group of its own ends the rest once Pi or the shell is gone.
 */
export async function runInShell(
  { pi, ctx }: Host,
  variables: string,
  command: string,
  { onText, signal, timeout }: { onText: (text: string) => void; signal: AbortSignal; timeout: number },
): Promise<string> {
  const { shellPath, shellCommandPrefix } = pi.getSettings();
  const shell = Pi.createLocalBashOperations({ shellPath: shellPath && expandPath(ctx.cwd, shellPath) });
  const [end, over, decoder] = [randomUUID(), new AbortController(), new StringDecoder()];
  const watcher = `while kill -0 ${process.pid} && kill -0 $$; do sleep 0.2; done; kill -s KILL -- -$$; pkill -9 -s $$`;
  const inner = singleQuoted(joinTruthy("\n", shellCommandPrefix, command));
  const script = joinTruthy(
    "\n",
    !WINDOWS && `(set -m; (${watcher}) &) </dev/null >/dev/null 2>&1`,
    variables,
    `{ "$0" -c ${inner} 2>&1 9>&1; printf '${end}%03d' $?; } 2>/dev/null | cat`,
  );
  let [held, status] = ["", ""];
  const onData = (chunk: Buffer): void => {
    if (status) return;
    const text = held + decoder.write(chunk);
    const at = text.indexOf(end);
    const code = at < 0 ? "" : text.slice(at + end.length, at + end.length + 3);
    const upTo = at < 0 ? Math.max(0, text.length - end.length) : at;
    onText(text.slice(0, upTo));
    held = code.length === 3 ? "" : text.slice(upTo);
    if (code.length < 3) return;
    status = `exit ${Number(code)}`;
    over.abort();
  };
  const failure = await shell
    .exec(script, ctx.cwd, { onData, signal: AbortSignal.any([signal, over.signal]), timeout })
    .then(
      ({ exitCode: code }) => (code ? `exit ${code}` : "killed"),
      (error: unknown) =>
        Ai.formatThrownValue(error).replace(/^timeout:.*/, `timed out after ${writeDuration(timeout)}`),
    );
  onText(held);
  return status || failure;
}

/** Refuses a check that Pi's shell could not run as the loop needs. It tries a command of its own, never the check. */
export async function checkShell(host: Host, check: string, signal: AbortSignal): Promise<void> {
  const piped = needsPipefail(check);
  let output = "";
  const status = await runInShell(host, "", piped ? withPipefail("(exit 3) | true") : "exit 3", {
    onText: (text) => (output += text),
    signal,
    timeout: PROBE_SECONDS,
  });
  signal.throwIfAborted();
  if (status === "exit 3" && (!piped || output.includes(PIPE_MARK))) return;
  const what = piped ? "a check with a pipe, which needs pipefail" : "a check";
  throw new Refusal(
    `Pi's shell cannot run ${what}: ${oneLine(output) || oneLine(status)}\nInstall bash, or set shellPath to it in Pi's settings.json.`,
  );
}
