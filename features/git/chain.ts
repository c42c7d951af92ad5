// The chain: the series of commits under refs/pi-loop in which the loop keeps every round, off the user's branches.
import { joinTruthy, Loop, type MaybeText, oneLine, type State } from "../../index.ts";
import { bodyOf } from "../rounds/replies.ts";
import { reportLine } from "../rounds/state.ts";
import { fromBytes, gitBytes, toBytes } from "../util/git.ts";
import type { Snapshot } from "./entries.ts";
import { LOOP_IDENTITY, Repository } from "./repository.ts";
import { goesBack } from "./state.ts";

export const SAVED_LATE = "Saved late";

/** In a round's commit, this stands before each path in which an edit of the user's overlaps the round's. */
export const WITH_USERS_EDIT = "With an edit of yours: ";

export const ROLE_TRAILER = "Pi-Loop-Role";

/**
 * What a commit holds: a round that stays or one that does not, the files between rounds, or a state that is about to
 * be undone. The role is a trailer in the message's last paragraph, where nothing that a model writes can stand.
 */
export type Role = "round" | "taken-back" | "files" | "passing" | "put-back";

/** Reads and extends one session's chain. */
export class Chain {
  private readonly repository: Repository;
  private readonly ref: string;

  constructor(repository: Repository, ref: string) {
    this.repository = repository;
    this.ref = ref;
  }

  async tip(): Promise<{ commit: string; tree: string; subject: string } | undefined> {
    const format = "--format=%(objectname) %(tree) %(subject)";
    const line = await this.repository.line(["for-each-ref", format, this.ref]);
    const [commit = "", tree = "", ...words] = line.split(" ");
    return commit ? { commit, tree, subject: words.join(" ") } : undefined;
  }

  /**
   * Commits a snapshot, unless the last commit has the same tree, and returns the chain's last commit. `movedTo` is
   * where the user has put HEAD.
   */
  async add({ tree }: Snapshot, role: Role, message: string, movedTo?: string): Promise<string> {
    const { repository } = this;
    const tip = await this.tip();
    if (tip?.tree === tree && !movedTo) return tip.commit;
    const head = tip ? movedTo : (await repository.commitOf("HEAD")) || "none";
    const call = {
      input: toBytes(
        `${message}\n\n${joinTruthy("\n", head && `Head: ${head}`, `${ROLE_TRAILER}: ${role}`)}\n`,
      ),
      env: LOOP_IDENTITY,
    };
    const parent = tip ? ["-p", tip.commit] : [];
    const commit = await repository.line(["commit-tree", "--no-gpg-sign", ...parent, tree], call);
    await repository.run(["update-ref", this.ref, commit, tip?.commit ?? ""], { env: LOOP_IDENTITY });
    return commit;
  }

  /** Commits all that has changed since the last good snapshot as the work of a round whose own snapshot failed. */
  async addLate(snapshot: Snapshot, round: number): Promise<void> {
    const tip = await this.tip();
    if (tip && !tip.subject.startsWith(`Round ${round}:`))
      await this.add(snapshot, "round", `Round ${round}: (no report)\n\n${SAVED_LATE}`);
  }

  /** Protects a tree that has no commit yet from `git gc`. With no snapshot, it ends that protection. */
  async pin(snapshot?: Snapshot): Promise<void> {
    const ref = this.ref.replace("pi-loop", "pi-loop-open");
    const change = snapshot ? [ref, snapshot.tree] : ["-d", ref];
    await this.repository.run(["update-ref", ...change], { env: LOOP_IDENTITY });
  }
}

/** The message of a round's commit. The first paragraph of the body is the loop's own, and `/loop-branch` copies it. */
export function roundMessage(state: State, report: string): string {
  const { found, iteration, check, options } = state;
  const fate = found.fate === "kept" ? "Kept" : options["keep-best"] && "Not kept";
  const facts = joinTruthy(
    "\n",
    found.passed === undefined
      ? "Not checked"
      : `Check: ${found.passed ? "passed" : "failed"} (${check?.status})`,
    found.score !== undefined && `Score: ${found.score}`,
    found.verdict && `Review: ${oneLine(found.verdict)}`,
    ...Object.keys(state.overlaps).map((path) => WITH_USERS_EDIT + oneLine(fromBytes(path))),
    goesBack(state) ? "To be taken back" : fate,
  );
  const subject = reportLine(state) || "(no report)";
  return joinTruthy("\n\n", `Round ${iteration}: ${subject}`, facts, bodyOf(report, subject));
}

/** The diff of all the work since the loop began, as evidence for the reviewer. */
export async function diffSoFar({ ctx, store }: Loop): Promise<MaybeText> {
  const { firstCommit, tree } = store.state;
  const end = tree?.end?.split("-")[0];
  if (!firstCommit || !end) return undefined;
  const diff = await gitBytes(["diff-tree", "-p", "--stat", firstCommit, end, "--", ":/"], { cwd: ctx.cwd });
  return `## What has changed since the start\n${diff.toString() || "Nothing."}`;
}
