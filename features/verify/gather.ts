// Takes the user's tests and the goal's lists as the loop starts, and has the record of changes keep them up to date.
import * as Ai from "@earendil-works/pi-ai";
import { clip, LINE, Loop, oneLine, Refusal, type State } from "../../index.ts";
import { Project } from "../changes/project.ts";
import { ChangeRecord } from "../changes/record.ts";
import { isAsBefore } from "../changes/versions.ts";
import type { Patch } from "../rounds/state.ts";
import { runGit } from "../util/git.ts";
import { service } from "../util/service.ts";
import { Originals, RECOUNT } from "./originals.ts";
import { WorkLists } from "./work-lists.ts";

/**
 * What the model has changed under an earlier start on this goal is still in doubt, unless the user has committed or
 * edited that file since the ending. If they have committed all, the tests are counted anew.
 */
export async function gather(loop: Loop, state: State): Promise<Patch> {
  const [record, originals] = [service(loop, ChangeRecord), service(loop, Originals)];
  const { project } = (await record.open()).looks;
  const { headAtEnd: from } = state;
  const sinceEnding =
    from === null ? undefined : record.moves?.broughtBy({ kind: "commit", from, to: "HEAD" });
  const committed = (await sinceEnding?.catch(() => undefined)) ?? [];
  const uncommitted = (): Promise<string> => runGit(["diff-index", "--name-only", "HEAD"], loop.ctx);
  const accepted = (path: string, version?: string): boolean =>
    committed.includes(project.at(path)) ||
    (from !== null && version !== undefined && !isAsBefore(version, originals.versions.of(project.at(path))));
  return {
    ...(committed.length > 0 && !(await uncommitted()) ? RECOUNT : {}),
    ...(await originals.gather(state, accepted)),
    ...service(loop, WorkLists).gather(state, accepted),
    headAtGoal: state.headAtGoal || record.headAtStart,
    headAtEnd: null,
    gathered: true,
  };
}

export function hookFollowers(loop: Loop): void {
  service(loop, ChangeRecord).followers.push(
    (writerOf, paths, read = []) => service(loop, Originals).follow(writerOf, paths && [...paths, ...read]),
    (writerOf, paths) => service(loop, WorkLists).follow(writerOf, paths),
  );
}

/** Refuses a value of --allow that git cannot read, and warns of one that names no file. */
export async function checkAllowed({ ctx, display }: Loop, allow: string): Promise<void> {
  const project = new Project(ctx, true);
  const files = await project.files().catch(() => []);
  const matched = await project.matching(files, allow).catch((error: unknown) => {
    throw new Refusal(`--allow cannot be used: ${oneLine(Ai.formatThrownValue(error))}`);
  });
  if (matched.length === 0) display.warn(`--allow ${clip(allow, LINE)} matches no file that is there now.`);
}
