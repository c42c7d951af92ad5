// Carries a command to a loop in another process, as a file in a folder beside its session.
import { randomUUID } from "node:crypto";
import * as fs from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { type Address, fromJson, isOtherLivePi, type Owner, Refusal, type Verb } from "../../index.ts";

const DELIVERY_SECONDS = 10;
export const STOP_VERBS = ["off", "off-now", "pause"] as const satisfies Verb[];
export type StopVerb = (typeof STOP_VERBS)[number];

/** What another Pi asks of the loop: to stop or pause, or to hear a message. */
type RemoteCommand = { verb: StopVerb } | { text: string };

/** Sends a command, and resolves once the loop has taken it. */
export async function post({ file: session, owner, lone }: Address, command: RemoteCommand): Promise<void> {
  if (lone) {
    throw new Refusal(
      `The loop in process ${owner.pid} is still on. It runs from index.ts alone, which takes no command from another Pi: type the command in that one.`,
    );
  }
  const [inbox, id] = [`${session}.inbox`, randomUUID()];
  const [draft, file] = [join(inbox, id), join(inbox, `${prefixFor(owner)}${Date.now()}-${id}`)];
  fs.mkdirSync(inbox, { mode: 0o700, recursive: true });
  if (!isPrivateFolder(inbox)) throw new Error(`${inbox} is not yours alone, so nothing was sent.`);
  fs.writeFileSync(draft, JSON.stringify(command), { mode: 0o600 });
  fs.renameSync(draft, file);
  const deadline = Date.now() + DELIVERY_SECONDS * 1000;
  while (fs.existsSync(file) && isOtherLivePi(owner) && Date.now() < deadline) await sleep(50);
  const withdrawn = seize(file);
  await fs.promises.rmdir(inbox).catch(() => {});
  if (withdrawn) throw new Error(`The loop in process ${owner.pid} did not take this, so it was withdrawn.`);
}

export function collect({ file, owner }: Address): RemoteCommand[] {
  const inbox = `${file}.inbox`;
  const names = isPrivateFolder(inbox) ? fs.readdirSync(inbox) : [];
  return names
    .filter((name) => name.startsWith(prefixFor(owner)))
    .toSorted()
    .flatMap((name) => (fromJson(seize(join(inbox, name)) ?? "") as RemoteCommand | undefined) ?? []);
}

/**
 * The start of a command's file name. It names one run of the loop in one process, so a later run never gets the
 * command.
 */
function prefixFor({ pid, birth, since }: Owner): string {
  return `${pid}-${birth}-${since}-`;
}

function isPrivateFolder(path: string): boolean {
  const stat = fs.lstatSync(path, { throwIfNoEntry: false });
  if (!stat?.isDirectory()) return false;
  return !process.getuid || (stat.uid === process.getuid() && (stat.mode & 0o077) === 0);
}

/** Reads and deletes a command. Whoever succeeds has it: the loop to obey it, or the sender to withdraw it. */
function seize(path: string): string | undefined {
  try {
    const text = fs.readFileSync(path, "utf8");
    fs.unlinkSync(path);
    return text;
  } catch {
    return undefined;
  }
}
