// Finds the processes that the model has started and that still run. Pi gives each of its shell calls the variable
// PI_SESSION_ID, which all that they start inherits.
import { execFile } from "node:child_process";
import * as fs from "node:fs";
import { promisify } from "node:util";
import type * as Pi from "@earendil-works/pi-coding-agent";
import { attempt, WINDOWS } from "../../index.ts";
import { namesIn } from "../util/files.ts";

export interface LiveProcess {
  pid: number;
  command: string;
}

/** Windows shows no other process's variables, so none is found there. */
export async function modelsProcesses({ sessionManager }: Pi.ExtensionContext): Promise<LiveProcess[]> {
  const variable = `PI_SESSION_ID=${sessionManager.getSessionId()}`;
  if (WINDOWS) return [];
  const found = fs.existsSync("/proc/self/environ") ? inProc(variable) : await byPs(variable).catch(() => []);
  return found.filter(({ pid }) => pid !== process.pid);
}

function inProc(variable: string): LiveProcess[] {
  const read = (pid: string, name: string): string[] =>
    attempt(() => fs.readFileSync(`/proc/${pid}/${name}`, "utf8").split("\0")) ?? [];
  return namesIn("/proc")
    .filter((pid) => /^\d+$/.test(pid) && read(pid, "environ").includes(variable))
    .map((pid) => ({ pid: Number(pid), command: read(pid, "cmdline").join(" ").trim() }));
}

/** With -E, the `ps` of macOS prints the variables after the command. They may hold keys, and are cut off. */
async function byPs(variable: string): Promise<LiveProcess[]> {
  const { stdout } = await promisify(execFile)("ps", ["-xwwE", "-o", "pid=,command="], {
    maxBuffer: Infinity,
  });
  return stdout.split("\n").flatMap((line) => {
    const [, pid, command = ""] = /^ *(\d+) (.*?) \w+=/.exec(line) ?? [];
    return pid && line.split(" ").includes(variable) ? { pid: Number(pid), command } : [];
  });
}
