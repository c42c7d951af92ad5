// Tries a pass on the check as it was: in a copy of the project, with its files as the user left them.
import { homedir } from "node:os";
import { join, relative, resolve } from "node:path";
import * as Ai from "@earendil-works/pi-ai";
import { defined, isFile, joinTruthy, Loop, oneLine, realPath } from "../../index.ts";
import { gitStatus } from "../git/stamps.ts";
import type { Findings } from "../rounds/state.ts";
import { isBelow, relativePath, workingTreeOf } from "../util/files.ts";
import { service } from "../util/service.ts";
import { listed } from "../util/text.ts";
import { CheckFiles } from "./check-files.ts";
import { lastLines } from "./output.ts";
import { replaceInCopy, withCopy } from "./project-copy.ts";
import { runCheck } from "./reading.ts";
import { traceCheck } from "./scripts.ts";

/** `doubt` is empty if the check passes that way, and `tests` is then what it counted. */
export type Trial = NonNullable<Findings["trial"]>;

const FAILURE_LINES = 5;

export const untriedDoubt = (paths: string[], why: string): string =>
  `The model has changed files that define the check: ${listed(paths)}. Whether it passes without those changes is not known: ${why}.`;

export async function tryOriginals(loop: Loop, signal: AbortSignal): Promise<Trial> {
  service(loop, CheckFiles).look(false);
  const paths = Object.keys(loop.store.state.tampered);
  if (paths.length === 0) return { doubt: "" };
  try {
    return await tryInCopy(loop, paths, signal);
  } catch (error) {
    signal.throwIfAborted();
    return { doubt: untriedDoubt(paths, oneLine(Ai.formatThrownValue(error))) };
  }
}

/** Throws if the trial would prove nothing. */
async function tryInCopy(loop: Loop, paths: string[], signal: AbortSignal): Promise<Trial> {
  const { ctx, store } = loop;
  const { state } = store;
  const cwd = realPath(ctx.cwd);
  const root = ((await gitStatus(ctx)) && workingTreeOf(cwd)) || cwd;
  const originals = paths.map((path) => service(loop, CheckFiles).originals.find(state.defining[path]));
  const lost = paths.find((path, i) => state.defining[path] && !originals[i]);
  if (lost) throw new Error(`the earlier version of ${lost} could not be kept`);
  const refuseAbsolutePaths = (folder: string): void => {
    const { scripts, text } = traceCheck(state.options.check ?? "", folder);
    const texts = [text, ...scripts.map((script) => script.text)];
    if (texts.some((each) => namesFolder(each, root) || namesFolder(each, ctx.cwd)))
      throw new Error("the check names the project by an absolute path, so it cannot be run in a copy");
  };
  refuseAbsolutePaths(cwd);

  return withCopy(root, signal, async (copy) => {
    const here = join(copy, relative(root, cwd));
    for (const [i, path] of paths.entries()) replaceInCopy(copy, resolve(here, path), originals[i]);
    refuseAbsolutePaths(here);
    const before = await runCheck(loop, state, signal, here);
    if (before.passed) return defined({ doubt: "", tests: before.tests });

    // The copy itself may be the cause, as when the check needs git.
    for (const path of paths) {
      const current = resolve(cwd, path);
      replaceInCopy(copy, resolve(here, path), isFile(current) ? current : undefined);
    }
    const control = await runCheck(loop, state, signal, here);
    if (!control.passed)
      throw new Error(
        `in a copy of the project, which has no .git, it fails even with them (${control.status})`,
      );
    const failure = lastLines(before.output.replaceAll(copy, root), FAILURE_LINES);
    const doubt = `It passes only with the model's changes to ${listed(paths)}. Without them it fails (${before.status}).`;
    return { doubt: joinTruthy("\n", doubt, before.output && failure) };
  });
}

/** Whether a text has the absolute path of a folder, in any way that a script would spell it. */
function namesFolder(text: string, folder: string): boolean {
  const slashed = folder.replaceAll("\\", "/");
  const fromHome = isBelow(homedir(), folder) && relativePath(homedir(), folder);
  const spellings = [
    folder,
    slashed,
    slashed.replace(/^(\w):/, (_drive, letter: string) => `/${letter.toLowerCase()}`),
  ];
  if (fromHome) spellings.push(...["~", "$HOME", "${HOME}", '$HOME"'].map((home) => `${home}/${fromHome}`));
  return spellings.some((path) =>
    text
      .split(path)
      .some((piece, i, pieces) => i > 0 && !/^[\w.-]/.test(piece) && !/[\w.})]$/.test(pieces[i - 1] ?? "")),
  );
}
