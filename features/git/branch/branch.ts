// /loop-branch: writes the branch, and says how to take or undo its work.
import { clip, joinTruthy, Loop, type MaybeText, oneLine, plural, Refusal, WINDOWS } from "../../../index.ts";
import { addressee } from "../../remote/reach.ts";
import { bodyOf, headline, saysSomething } from "../../rounds/replies.ts";
import { withSlashes } from "../../util/files.ts";
import { fromBytes, toBytes } from "../../util/git.ts";
import { listed, SCREEN_WIDTH, shellWord, splitWords, SUBJECT } from "../../util/text.ts";
import { Chain } from "../chain.ts";
import { differences, gitMode, gitQuoted } from "../entries.ts";
import { LOOP_IDENTITY, Repository } from "../repository.ts";
import { Snapshots } from "../snapshots.ts";
import { chainOf, REMEMBERED_PATHS } from "../state.ts";
import { type ChainRound, type History, readChain } from "./history.ts";
import { outline } from "./outline.ts";

const TRAILER = "Pi-Loop-Checkpoint";
const UNAPPLY = "apply -R --whitespace=nowarn --no-ignore-whitespace";

/** Where case is ignored, `fast-import` would take a rename of it for a change of the old name. */
const EXACT_NAMES = {
  GIT_CONFIG_PARAMETERS: joinTruthy(" ", process.env.GIT_CONFIG_PARAMETERS, "'core.ignorecase=false'"),
};

export async function makeBranch(loop: Loop, typed: string): Promise<void> {
  const { ctx, driver, display } = loop;
  const { log, elsewhere } = addressee(loop, "/loop-branch", { reads: true });
  const { state } = log;
  const repository = await Repository.open(ctx).catch(() => undefined);
  const chain = repository && state.owner.session && new Chain(repository, chainOf(state));
  if (!repository || !chain || !(await chain.tip()))
    throw new Refusal(
      "This session has no checkpoints to make a branch of. Turn them on with /loop --checkpoint.",
    );
  if (state.unsaved && !driver.on && !elsewhere) {
    const snapshots = new Snapshots(repository);
    await chain.addLate(await snapshots.begin(state), state.unsaved);
    snapshots.forget();
  }
  const [history, head] = [await readChain(repository, chainOf(state)), await repository.commitOf("HEAD")];
  // Commits since the last round are the user's, and the branch builds on them.
  const movedSince = !state.open && state.head === (history.base || "none") && head !== history.base;
  if (movedSince && (await repository.descends(head, history.base)))
    Object.assign(history, { base: head, baseAt: Infinity });
  const name = splitWords(typed).join(" ") || `loop-${state.owner.session.slice(-8)}`;
  const { text, warning } = await new Branch(repository, history, name).make(state.head || "HEAD");
  display.say(text, warning ? "warning" : "info");
}

/** Makes or extends one branch of ordinary commits. */
class Branch {
  private readonly repository: Repository;
  private readonly history: History;
  private readonly name: string;
  private readonly ref: string;

  constructor(repository: Repository, history: History, name: string) {
    this.repository = repository;
    this.history = history;
    this.name = name;
    this.ref = `refs/heads/${name}`;
  }

  /**
   * Writes the branch, and returns the report and the warnings for the user. `roundsHead` is where the last round left
   * HEAD.
   */
  async make(roundsHead: string): Promise<{ text: string; warning?: MaybeText }> {
    const {
      repository,
      name,
      history: { base },
    } = this;
    const [old, reached] = await this.admit();
    // If the user has merged the branch and gone on from there, the branch goes on from their HEAD too.
    const start = old && !(await repository.descends(base, old)) ? old : base;
    const whole = await outline(repository, this.history, base);
    const { commits } = old ? await outline(repository, this.history, start, reached) : whole;
    if (commits.length > 0) await this.write(start, commits);
    else if (!old) return { text: "No kept round has work that HEAD lacks, so no branch was made." };
    const count = commits.length && plural(commits.length, old ? "more commit" : "commit");
    const range = [roundsHead, `^${this.ref}`, `^${base || this.ref}`];
    const repeated = Number(
      await repository.line(["rev-list", "--count", "--ignore-missing", ...range, "--"]),
    );
    const warning = allNames(
      "These may also hold uncommitted work of yours, which is in the branch too",
      whole.mixed,
    );
    const text = joinTruthy(
      "\n",
      `The branch ${name} has ${count || "every kept round"}. To read it:`,
      `  git log -p ${base && `${base.slice(0, 10)}..`}${shellWord(this.ref)} --`,
      repeated &&
        `The model, or you, made ${plural(repeated, "commit")} during rounds. The branch repeats that work.`,
      warning,
      allNames("Left out, as git ignores them", whole.ignored),
      allNames("Your files differ from the branch in", await repository.differingFrom(this.ref)),
      (await repository.isSet("commit.gpgSign", false)) &&
        "Despite commit.gpgSign, the commits are unsigned.",
      await this.howToTake(),
      !warning && (await this.howToUndo()),
    );
    return { text, warning };
  }

  /**
   * Refuses a branch that must not be changed. Otherwise returns the commit that it is at, if it exists, and the
   * checkpoint that it has reached.
   */
  private async admit(): Promise<[old: string, reached?: number]> {
    const { repository, name, ref } = this;
    const valid = await repository.line(["check-ref-format", "--branch", name]).catch(() => "");
    if (valid !== toBytes(name)) throw new Refusal(`"${clip(name, 40)}" is not a valid name for a branch.`);
    const stays = "so it stays as it is. Choose another name.";
    const worktrees = await repository.run(["worktree", "list", "--porcelain"]);
    if (worktrees.includes(toBytes(`\nbranch ${ref}\n`)))
      throw new Refusal(`The branch ${name} is checked out, ${stays}`);
    const old = await repository.commitOf(ref);
    if (!old) return [old];
    const message = await repository.line(["log", "-1", "--no-show-signature", "--format=%B", old, "--"]);
    const source = message.split(`\n${TRAILER}: `).at(-1)?.split("\n")[0] ?? "";
    if (!this.history.commits.includes(source))
      throw new Refusal(`The branch ${name} holds other commits, ${stays}`);
    return [old, this.history.commits.indexOf(source)];
  }

  /** Writes all commits with one git process. That signs none, and moves a branch only forwards. */
  private async write(start: string, commits: ChainRound[]): Promise<void> {
    const { repository } = this;
    // The author and the committer are those that `git commit` would name. If git knows none, it is the loop.
    const who = (role: string): Promise<string> => {
      const asking = ["var", `GIT_${role}_IDENT`];
      return repository.line(asking).catch(() => repository.line(asking, { env: LOOP_IDENTITY }));
    };
    const people = `author ${await who("AUTHOR")}\ncommitter ${await who("COMMITTER")}`;
    const stream = commits.flatMap((round, i) => {
      const message = toBytes(branchMessage(round));
      return [
        `commit ${toBytes(this.ref)}\n${people}\ndata ${message.length}\n${message}`,
        ...(i === 0 && start ? [`from ${start}`] : []),
        ...round.changes.flatMap(({ path, to }) => (to ? [] : `D ${gitQuoted(path)}`)),
        ...round.changes.flatMap(({ path, to }) =>
          to ? `M ${gitMode(to)} ${to.id} ${gitQuoted(path)}` : [],
        ),
      ];
    });
    await repository.run(["fast-import", "--quiet", "--done"], {
      input: `${stream.join("\n")}\ndone\n`,
      env: EXACT_NAMES,
    });
  }

  /**
   * The command that brings the branch's work into the user's branch. Git refuses a merge while the files hold the
   * same work uncommitted, so that case gets a reset. A command names the full ref, which no tag or file can be
   * mistaken for, and every option that a git setting could change.
   */
  private async howToTake(): Promise<MaybeText> {
    const { repository, ref } = this;
    const [head, name] = [await repository.commitOf("HEAD"), shellWord(ref)];
    if (await repository.descends(head, ref)) return undefined;
    const work = differences(await repository.files(this.history.base), await repository.files(ref));
    const uncommitted = new Set(await repository.differingFrom(head));
    if (!work.some(({ path }) => uncommitted.has(path)))
      return `To bring the work into your branch:${pasteable("git merge --ff --no-squash --commit --no-edit", name, " \\")}`;
    const effect = "(no file changes, but all is unstaged):";
    const reset = `git reset -q ${name} --`;
    if (!head) return `To bring the work into your branch ${effect}\n  ${reset}`;
    return (await repository.descends(ref, head))
      ? `To bring the work into your branch ${effect}${pasteable(`git merge-base --is-ancestor HEAD ${name} &&`, reset)}`
      : `To switch to the branch ${effect}${pasteable(`git symbolic-ref HEAD ${shellWord(ref)} &&`, "git reset -q")}`;
  }

  private async howToUndo(): Promise<MaybeText> {
    const { repository } = this;
    const base = (this.history.base || (await repository.line(["mktree"]))).slice(0, 10);
    const input = await repository.bytes(["diff-tree", "-p", "--binary", base, this.ref]);
    if (!(await repository.succeeds([...UNAPPLY.split(" "), "--check"], { input }))) return undefined;
    const diff = `git diff-tree -p --binary ${base} ${shellWord(this.ref)} -- :/ |`;
    if (WINDOWS)
      return `To undo only that work:\n  ${diff} git -C ${shellWord(withSlashes(repository.root))} ${UNAPPLY}`;
    return `To undo only that work:\n  ${diff}\n    git -C "$(git rev-parse --show-toplevel)" \\\n    ${UNAPPLY}`;
  }
}

function branchMessage({ commit, title, facts, report, changes }: ChainRound): string {
  const [, round, subject = ""] = /^Round (\d+): (.*)/s.exec(title) ?? [];
  const says = subject !== "(no report)" && headline(subject) === subject && saysSomething(subject);
  const results = facts.filter((fact) => fact !== "Kept" && fact !== "Not kept");
  return joinTruthy(
    "\n\n",
    says ? subject : clip(`Change ${listed(changes.map(({ path }) => fromBytes(path)))}`, SUBJECT),
    bodyOf(report, subject),
    [`Round: ${round}`, ...results].join("\n"),
    `${TRAILER}: ${commit}\n`,
  );
}

/**
 * A command that an 80-column screen wraps could not be pasted, so a long one is continued on a second line.
 * The shells of Windows share no way to do that.
 */
function pasteable(first: string, second: string, atBreak = ""): string {
  const breaks = !WINDOWS && first.length + second.length + 3 > SCREEN_WIDTH;
  return `\n  ${first}${breaks ? `${atBreak}\n    ` : " "}${second}`;
}

function allNames(lead: string, paths: string[]): MaybeText {
  const shown = paths.slice(0, REMEMBERED_PATHS).map((path) => oneLine(fromBytes(path)));
  const more = paths.length - shown.length;
  return shown.length && `${lead}: ${joinTruthy(", ", ...shown, more && `and ${more} more`)}`;
}
