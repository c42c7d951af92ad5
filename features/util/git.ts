// Runs git so that no setting, hook or inherited variable can change what it does.
import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import { oneLine, WINDOWS } from "../../index.ts";

const GIT_SECONDS = 300;
const NO_HOOKS = join(tmpdir(), randomUUID());

export interface GitCall {
  cwd: string;
  env?: Record<string, string | undefined>;
  input?: string | Buffer;
  index?: string; // The index file to use in place of the user's.
}

/** Git's input and output are handled in latin1, which carries any file name unharmed. */
export const fromBytes = (bytes: string): string => Buffer.from(bytes, "latin1").toString();
export const toBytes = (text: string): string => Buffer.from(text).toString("latin1");
export const fieldsOf = (output: string): string[] => output.split("\0").slice(0, -1);
export const records = (items: string[]): string => items.map((item) => `${item}\0`).join("");

/** Git has run, and has exited with an error. */
class GitFailure extends Error {}

/** Runs git and returns its output. Ctrl+C does not interrupt it half way. */
export async function gitBytes(args: string[], { cwd, env, index, input = "" }: GitCall): Promise<Buffer> {
  const off = ["fsmonitor", "splitIndex", "safecrlf", "sparseCheckout", "protectNTFS", "protectHFS"];
  const encodings = ["i18n.commitEncoding=UTF-8", "i18n.logOutputEncoding=UTF-8"];
  const config = [`core.hooksPath=${NO_HOOKS}`, ...off.map((name) => `core.${name}=false`), ...encodings];
  const inherited = Object.entries(process.env).filter(
    ([name]) => !/^GIT_(?:\w+_PATHSPECS|TRACE2_EVENT)$/.test(name),
  );
  const own = { GIT_OPTIONAL_LOCKS: "0", GIT_NO_REPLACE_OBJECTS: "1", GIT_INDEX_FILE: index };
  const child = spawn("git", [...config.flatMap((setting) => ["-c", setting]), ...args], {
    cwd,
    env: { ...Object.fromEntries(inherited), ...own, ...env },
    detached: !WINDOWS,
    signal: AbortSignal.timeout(GIT_SECONDS * 1000),
  });
  child.stdin.on("error", () => {}).end(input, "latin1");
  const [[code], output, errors] = await Promise.all([
    once(child, "close"),
    buffer(child.stdout),
    buffer(child.stderr),
  ]);
  if (code !== 0) throw new GitFailure(`git ${args[0]}: ${oneLine(errors.toString())}`);
  return output;
}

export async function runGit(args: string[], call: GitCall): Promise<string> {
  return (await gitBytes(args, call)).toString("latin1");
}

/**
 * Merges the files `ours`, `base` and `theirs`, and gives nothing if they are binary or their changes collide. With a
 * `winner`, that side decides a collision.
 */
export function mergeFiles(files: string[], winner?: "--ours" | "--theirs"): Promise<Buffer | undefined> {
  const args = ["merge-file", "-p", ...(winner ? [winner] : []), ...files];
  return gitBytes(args, { cwd: tmpdir() }).catch((error: unknown) => {
    if (error instanceof GitFailure) return undefined;
    throw error;
  });
}
