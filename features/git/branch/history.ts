// Reads the rounds that were kept from the chain, which is the series of the loop's commits under refs/pi-loop.
import { fieldsOf } from "../../util/git.ts";
import { type Role, ROLE_TRAILER } from "../chain.ts";
import { type Change, fileMode } from "../entries.ts";
import { headOfOlderChain, roleOfOlderCommit } from "../older.ts";
import { Repository } from "../repository.ts";

/** A round that was not taken back. `at` is its place in the chain. */
export interface ChainRound {
  at: number;
  commit: string;
  before: string; // The commit with the files as the round began.
  title: string;
  facts: string[];
  report: string;
  changes: Change[];
}

export interface History {
  commits: string[];
  rounds: ChainRound[];
  last: string; // The commit with the files as the loop left them.
  base: string; // Where the user last put HEAD.
  baseAt: number; // The place in the chain at which the user did so.
}

export async function readChain(repository: Repository, ref: string): Promise<History> {
  const format = "--format=%H %ct%n%B";
  const log = await repository.bytes(["log", "-z", "--reverse", "--no-show-signature", format, ref, "--"]);
  const history: History = { commits: [], rounds: [], last: "", base: "", baseAt: 0 };
  let before = "";
  for (const [at, text] of fieldsOf(log.toString()).entries()) {
    const [, commit = "", time = "", title = "", body = ""] =
      /^(\w+) (\d+)\n([^\n]*)\s*([^]*)/.exec(text) ?? [];
    const { role, head, facts, report } = readBody(title, body);
    if (head) Object.assign(history, { base: head.replace("none", ""), baseAt: at });
    else if (at === 0) history.base = await headOfOlderChain(repository, time);
    if (role === "round") history.rounds.push({ at, commit, before, title, facts, report, changes: [] });
    if (role === "round" || role === "files") history.last = commit;
    if (role !== "put-back") before = commit;
    history.commits.push(commit);
  }
  await readChanges(repository, history.rounds);
  return history;
}

function readBody(
  title: string,
  body: string,
): { role: Role; head?: string; facts: string[]; report: string } {
  const paragraphs = body.trim().split("\n\n");
  const trailers = new RegExp(`^(?:Head: (\\w+)\n)?${ROLE_TRAILER}: ([a-z-]+)$`).exec(
    paragraphs.at(-1) ?? "",
  );
  const [first = "", ...rest] = trailers ? paragraphs.slice(0, -1) : paragraphs;
  const facts = first.split("\n");
  const role = (trailers?.[2] as Role | undefined) ?? roleOfOlderCommit(title, facts);
  return { role, head: trailers?.[1] ?? /^Head: (\w+)$/.exec(first)?.[1], facts, report: rest.join("\n\n") };
}

async function readChanges(repository: Repository, rounds: ChainRound[]): Promise<void> {
  const input = rounds.map(({ commit, before }) => `${commit} ${before}\n`).join("");
  const diffs = await repository.run(["diff-tree", "-r", "-z", "--always", "--stdin"], { input });
  const commitOrChange = /(?:\w+|:(\d+) (\d+) (\w+) (\w+) \w\0([^\0]+))\0/g;
  const entry = (mode = "", id = "") => (Number(mode) ? { mode: fileMode(mode), id } : undefined);
  let i = -1;
  for (const [, from, to, fromId, toId, path] of diffs.matchAll(commitOrChange)) {
    if (path) rounds[i]?.changes.push({ path, from: entry(from, fromId), to: entry(to, toId) });
    else i++;
  }
}
