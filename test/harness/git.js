// Git, as the user of a sandbox runs it.
import { execFileSync } from "node:child_process";

export function gitIn(box, cwd = box.project) {
  return (...args) => execFileSync("git", args, { cwd, env: box.env, encoding: "utf8", stdio: "pipe" });
}

export function commitAll(box) {
  const git = gitIn(box);
  git("init", "-q", "-b", "main");
  git("config", "user.name", "Test");
  git("config", "user.email", "test@example.com");
  git("add", ".");
  git("commit", "-q", "--allow-empty", "-m", "Start");
  return git;
}

export const chainIn = (git) => git("for-each-ref", "--format=%(refname)", "refs/pi-loop").trim();

/** The subjects of the loop's commits, oldest first. */
export const subjects = (git) => git("log", "--reverse", "--format=%s", chainIn(git)).trim().split("\n");

/** All of git's state that is the user's. */
export function usersState(git) {
  return [
    git("for-each-ref", "refs/heads", "refs/tags", "refs/stash"),
    git("symbolic-ref", "HEAD"),
    git("ls-files", "--stage"),
    git("config", "--local", "--list"),
  ].join("\n");
}

/** Runs shell commands as the user, in the folder that Pi runs in. */
export const shell = (box, script) =>
  execFileSync("sh", ["-ec", script], {
    cwd: box.cwd ?? box.project,
    env: box.env,
    encoding: "utf8",
    stdio: "pipe",
  });

/** Runs the command under a line of a report, as if pasted into a shell. */
export function paste(box, lead, report) {
  const [, commands] = new RegExp(`${lead}.*:\\n((?: ? {2}.*\\n?)+)`).exec(report);
  shell(box, commands);
}
