// Tries a pass on the check as it was: in the project itself, with its files as the user left them.
import { hash } from "node:crypto";
import * as Ai from "@earendil-works/pi-ai";
import { defined, joinTruthy, LoopPart, type MaybeText, oneLine, type State } from "../../index.ts";
import { ChangeRecord } from "../changes/record.ts";
import type { Patch } from "../rounds/state.ts";
import { logLine } from "../runtime/notices.ts";
import { service } from "../util/service.ts";
import { listed, quote } from "../util/text.ts";
import { changedOriginals, Originals } from "./originals.ts";
import { lastLines } from "./output.ts";
import { runCheck } from "./reading.ts";
import { type CheckResult, isChallenged } from "./state.ts";
import { isLeftSwapped, putBackLeft, whileSwapped } from "./swap.ts";

export type Trial = NonNullable<State["trial"]>;

const FAILURE_LINES = 10;

export const untriedDoubt = (paths: string[], why: string): string =>
  `Files that define the check have changed: ${listed(paths)}. Whether it passes without those changes is not known: ${why}.`;

declare module "../../index.ts" {
  interface Facts {
    leftSwapped?: boolean; // The project's files are swapped, although no trial runs on them.
  }
}

export class Trials extends LoopPart {
  /** The signal of the trial that runs, if one does. */
  private current?: AbortSignal;
  private readonly record = service(this.loop, ChangeRecord);
  private readonly originals = service(this.loop, Originals);

  get isRunning(): boolean {
    return this.current?.aborted === false;
  }

  get leftSwapped(): boolean {
    return Boolean(this.loop.store.state.options.check) && isLeftSwapped(this.record.project.root);
  }

  putBack(): Patch {
    putBackLeft(this.loop, this.record.project.root);
    return {};
  }

  /** Gives the trial, and the result of the run on the real files that has followed it, if there was one. */
  async run(signal: AbortSignal): Promise<{ trial: Trial; afterwards?: CheckResult }> {
    const { loop, record } = this;
    await record.note(await record.verdict(loop.store.state, "loop"));
    // Git's look misses a file that the user has told it to skip.
    await this.originals.follow(() => "unknown");
    const { state } = loop.store;
    const { paths, newTests } = await this.plan(state);
    if (paths.length === 0) return { trial: { key: "", paths, doubt: "" } };
    const key = await this.keyOf(paths);
    if (key && key === state.trial?.key) return { trial: state.trial };

    logLine(loop, `Trying the check with your version of ${listed(paths)}.`);
    this.current = signal;
    try {
      const first = await this.checkWithout(paths, signal);
      const result =
        first.passed || newTests.length === 0
          ? first
          : await this.checkWithout([...paths, ...newTests], signal);
      // This leaves the builds and caches of the work, and not those of the trial.
      const afterwards = await runCheck(loop, state, signal);
      const trial = defined({ key: afterwards.passed ? key : "", paths, ...doubtAfter(result, paths) });
      return { trial, afterwards };
    } catch (error) {
      signal.throwIfAborted();
      return { trial: { key: "", paths, doubt: untriedDoubt(paths, oneLine(Ai.formatThrownValue(error))) } };
    } finally {
      if (this.current === signal) this.current = undefined;
    }
  }

  /** The changes that a trial leaves out, and the new tests, which it leaves out too if it fails with them. */
  private async plan(state: State): Promise<{ paths: string[]; newTests: string[] }> {
    const definition = await this.originals.definition();
    const { defining, tampered, allowed, testsAtStart } = state;
    const { project } = this.record;
    const oldTests = Object.keys(defining).filter(
      (path) => defining[path] && definition.kindOf(path) === "test",
    );
    const isNew = (path: string): boolean => !defining[path] && !allowed.includes(path);
    const added = oldTests.length > 0 || testsAtStart ? Object.keys(tampered).filter(isNew) : [];
    // A set-up holds for its folder and those below, so that of a new package cannot touch an old test.
    const reachesOldTest = (path: string): boolean => {
      const folder = project.fromRoot(path).replace(/(?:(?<![^/])(?:\.[^/]+|_*mocks_*)\/.*|[^/]*)$/, "");
      return !folder || oldTests.some((test) => project.fromRoot(test).startsWith(folder));
    };
    const setup = added.filter((path) => definition.kindOf(path) === "setup" && reachesOldTest(path));
    return {
      paths: [...changedOriginals(state), ...setup],
      newTests: added.filter((path) => definition.kindOf(path) === "test"),
    };
  }

  /** A hash of all that a trial's result depends on. It is empty if that is not known. */
  private async keyOf(paths: string[]): Promise<string> {
    const { defining, tamperedAs, options } = this.loop.store.state;
    const files = await this.record.fingerprint();
    const facts = [files, options["check-timeout"], tamperedAs, paths.map((path) => [path, defining[path]])];
    return files ? hash("sha1", JSON.stringify(facts)).slice(0, 12) : "";
  }

  private checkWithout(paths: string[], signal: AbortSignal): Promise<CheckResult> {
    const { loop, originals, record } = this;
    const { state } = loop.store;
    const replacements = paths.map((path) => {
      const copy = originals.versions.find(state.defining[path]);
      if (state.defining[path] && !copy) throw new Error(`the earlier version of ${path} could not be kept`);
      return { file: record.project.at(path), copy };
    });
    const swap = { root: record.project.root, replacements, signal };
    return whileSwapped(loop, swap, (swapped) => runCheck(loop, state, swapped));
  }
}

function doubtAfter(
  { passed, status, output, tests }: CheckResult,
  paths: string[],
): Pick<Trial, "doubt" | "tests"> {
  if (passed) return { doubt: "", tests: tests ?? null };
  const doubt = `The check passes only with the changes to ${listed(paths)}. Without them it fails (${status}).`;
  return { doubt: joinTruthy("\n", doubt, output && lastLines(output, FAILURE_LINES)) };
}

/** The command that lets the model keep the changes on which the latest trial has failed. */
export function acceptCommand(state: State): MaybeText {
  const { trial, options } = state;
  if (!isChallenged(state) || state.met || !trial?.doubt) return undefined;
  const pathspecs = trial.paths.map((path) => {
    const literal = /^:|[*?[\\]/.test(path) ? `:(literal)${path}` : path;
    return /\s|^["']/.test(literal) ? `'${literal.replaceAll("'", "\\'")}'` : literal;
  });
  return `/loop --allow ${quote(joinTruthy(" ", options.allow, ...pathspecs))}`;
}
